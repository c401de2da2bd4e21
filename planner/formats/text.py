"""Strict JSON from a file or standard input, gzipped or not, within the limits on its size."""

from __future__ import annotations

import gzip
import io
import json
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from ..support import limits
from ..support.collector import collector_paused
from ..support.errors import InputError, no_such_file, quote

StrPath = str | os.PathLike[str]

_CHUNK_BYTES = 2**20
_PIECE_BYTES = 2**16
_OP_KEY = re.compile(rb'"op"\s*:')
_STRUCTURE = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*")(\s*:)?|[{}]|-?Infinity|NaN')
_SYNTAX_HINTS = (
    (re.compile(r"[“”‘’']"), 'Use straight double quotes (").'),
    (re.compile(r"//|/\*|#"), "JSON has no comments."),
    (re.compile(r"```"), "Remove the Markdown fence around it."),
    (re.compile(r"True|False|None"), "JSON spells these true, false and null."),
    (re.compile(r",?\s*[]}]"), "Remove the comma before the closing bracket, or add the missing item."),
    (re.compile(r"\s*\Z"), "The file ends early; it may have been cut short."),
    (re.compile("[\u00a0\u200b\ufeff\x1a]"), "There is an invisible character here; remove it."),
)


def source_name(path: StrPath) -> str:
    return "standard input" if path == "-" else os.fspath(path)


def read_json(path: StrPath, *, is_plan: bool = False, may_hold_infinity: Callable[[Any], bool] | None = None) -> Any:
    """Parse a file, or standard input for "-". `may_hold_infinity` is asked of a document with Infinity or NaN."""
    source, data = source_name(path), _read_bytes(path, is_plan)
    try:
        with collector_paused():
            return json.loads(data, cls=_StrictDecoder, may_hold_infinity=may_hold_infinity)
    except json.JSONDecodeError as error:
        raise InputError(f"{source}: {_syntax_fault(error)}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        cause = f"byte {error.object[error.start]:#04x} is not {error.encoding}. A JSON file in UTF-8 is expected."
        raise InputError(f"{source}: line {line}: {cause}") from None
    except RecursionError:
        raise InputError(f"{source}: lists and objects may nest at most {limits.NESTING} deep") from None
    except ValueError:
        raise InputError(f"{source}: a number has thousands of digits") from None


def _read_bytes(path: StrPath, is_plan: bool) -> bytearray:
    source = source_name(path)
    try:
        if path == "-":
            return _read_bounded(sys.stdin.buffer, source, is_plan)
        with open(path, "rb") as stream:
            return _read_bounded(stream, source, is_plan)
    except FileNotFoundError:
        raise no_such_file(source) from None
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise InputError(f"{source}: the gzip data is damaged or cut short ({error})") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{source}: cannot be read: {getattr(error, 'strerror', None) or error}") from None


def _read_bounded(stream: Any, source: str, is_plan: bool) -> bytearray:
    data, ops, objects, lists, items = bytearray(), 0, 0, 0, 0
    for chunk in _chunks(stream, source):
        data += chunk
        if len(data) > limits.FILE_BYTES:
            raise InputError(f"{source}: larger than the limit of {limits.FILE_BYTES >> 20} MiB, once decompressed")
        # Counted before parsing, which would take gigabytes to find the same. UTF-16 adds the zeros.
        ops += len(_OP_KEY.findall(chunk.replace(b"\0", b"")))
        if ops > limits.OPS:
            raise InputError(f"{source}: more than the limit of {limits.OPS:,} ops")
        # An op need not have its key to take memory.
        objects, lists = objects + chunk.count(b"{"), lists + chunk.count(b"[")
        if objects > limits.OBJECTS or lists > limits.LISTS:
            limit = f"{limits.OBJECTS:,} objects" if objects > limits.OBJECTS else f"{limits.LISTS:,} lists"
            raise InputError(f"{source}: more than the limit of {limit}")
        # Beside its steps, a plan lists what it saves and what it recomputes.
        if is_plan and (items := items + chunk.count(b",")) > limits.STEPS + 2 * limits.OPS:
            raise InputError(f"{source}: more than the limit of {limits.STEPS:,} steps")
    return data


def _chunks(stream: Any, source: str) -> Iterator[bytes]:
    packed = _Counted(stream)
    unpacked: Any = gzip.GzipFile(fileobj=packed) if packed.head == b"\x1f\x8b" else packed
    total = 0
    while chunk := unpacked.read(_CHUNK_BYTES):
        total += len(chunk)
        if total > limits.GZIP_FREE_BYTES + limits.GZIP_RATIO * packed.count:
            raise InputError(
                f"{source}: unpacks to more than the limit of {limits.GZIP_RATIO} times its size, which no graph does"
            )
        yield chunk


class _Counted(io.RawIOBase):
    """A stream that shows its first two bytes, which a pipe may send one at a time, and counts what is read."""

    def __init__(self, stream: Any) -> None:
        self.stream, self.head, self.count = stream, stream.read(2), 0

    def read(self, size: int = -1) -> bytes:
        data: bytes = self.head[self.count : self.count + size] or self.stream.read(min(size, _PIECE_BYTES))
        self.count += len(data)
        return data


class _StrictDecoder(json.JSONDecoder):
    """Refuses what Python's parser lets through: a duplicate key, NaN and Infinity."""

    def __init__(self, may_hold_infinity: Callable[[Any], bool] | None) -> None:
        super().__init__(object_pairs_hook=self._object, parse_constant=self._constant)
        self.may_hold_infinity = may_hold_infinity
        self.has_duplicate = self.has_constant = False

    def decode(self, s: str, *_: Any) -> Any:
        document = super().decode(s)
        # The hooks are not told where they are, so the text is scanned for the place.
        if self.has_duplicate:
            raise next(_duplicate_keys(s))
        if self.has_constant and not (self.may_hold_infinity and self.may_hold_infinity(document)):
            found = next(match for match in _STRUCTURE.finditer(s) if match[0] in ("NaN", "Infinity", "-Infinity"))
            raise _Unacceptable(f"{found[0]} is not a JSON number. Give a finite one.", s, found.start())
        return document

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(result := dict(pairs)) != len(pairs):
            self.has_duplicate = True
        return result

    def _constant(self, spelling: str) -> float:
        self.has_constant = True
        return float(spelling)


class _Unacceptable(json.JSONDecodeError):
    """Its message is ours, and needs no hint."""


def _duplicate_keys(text: str) -> Iterator[_Unacceptable]:
    open_objects: list[set[str]] = []
    for match in _STRUCTURE.finditer(text):
        if match[0] == "{":
            open_objects.append(set())
        elif match[0] == "}":
            open_objects.pop()
        elif match[2]:
            if (key := json.loads(match[1])) in open_objects[-1]:
                yield _Unacceptable(
                    f"duplicate key {quote(key)}. Remove or rename one of the two.", text, match.start()
                )
            open_objects[-1].add(key)


def _syntax_fault(error: json.JSONDecodeError) -> str:
    place = f"line {error.lineno}, column {error.colno}"
    if isinstance(error, _Unacceptable):
        return f"{place}: {error.msg}"
    if not error.doc or error.doc.isspace():
        return "the file is empty"
    hint = next((f" {hint}" for pattern, hint in _SYNTAX_HINTS if pattern.match(error.doc, error.pos)), "")
    return f"{place}: not valid JSON: {error.msg.removesuffix(' at').removesuffix(' starting')}.{hint}"
