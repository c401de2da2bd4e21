"""Writing a file whole or not at all."""

from __future__ import annotations

import os
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..support.errors import PlannerError
from ..support.termination import cleaning_up
from .text import StrPath

_DESCRIPTOR = re.compile(r"(?:/dev|/proc/([0-9]+)(?:/task/[0-9]+)?)/fd/([0-9]{1,9})")
_MOST_LINKS = 40  # that Linux follows


def write_text(path: StrPath, text: str) -> None:
    """Replace a file atomically, or add to a stream such as /dev/stdout. A name that ends in .gz is compressed."""
    data = text.encode("utf-8", "backslashreplace")
    if os.fspath(path).endswith(".gz"):
        import gzip

        data = gzip.compress(data, compresslevel=6, mtime=0)
    check_writable(path)
    with _as_error(path):
        if (stream := _stream_at(path)) is None:
            _replace(Path(os.path.realpath(path)), data)
            return
        for printed in filter(None, (sys.stdout, sys.stderr)):
            printed.flush()
        with open(stream, "wb", closefd=False) if isinstance(stream, int) else open(stream, "ab") as file:
            file.write(data)


def check_writable(path: StrPath) -> None:
    """Refuse a write-protected file, as the shell does, or a missing or closed folder. Nothing is changed."""
    with _as_error(path):
        if isinstance(stream := _stream_at(path), int):
            os.write(stream, b"")
        elif stream is None:
            target = Path(os.path.realpath(path))
            with suppress(FileNotFoundError):  # a rename would replace it whatever its permissions
                os.close(os.open(target, os.O_WRONLY))
            tempfile.TemporaryFile(dir=target.parent).close()


def _stream_at(path: StrPath) -> int | StrPath | None:
    """What to write to where a rename would do harm: one of our descriptors, or a pipe, device or other process's.

    The links are followed one at a time, since /dev/stdout resolves all the way to the log that a job writes to.
    """
    link = os.fspath(path)
    for _ in range(_MOST_LINKS):
        folder = os.path.realpath(os.path.dirname(link))
        if found := _DESCRIPTOR.fullmatch(os.path.join(folder, os.path.basename(link))):
            return int(found[2]) if found[1] in (None, str(os.getpid())) else path
        if not os.path.islink(link):
            break
        link = os.path.join(folder, os.readlink(link))
    return path if os.path.exists(path) and not os.path.isfile(path) else None


@contextmanager
def _as_error(path: StrPath) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise PlannerError(f"{path}: cannot be written: {getattr(error, 'strerror', None) or error}") from None


def _replace(target: Path, data: bytes) -> None:
    draft, exists = target.parent / f".recompute-{os.urandom(6).hex()}.tmp", target.exists()
    # Whoever opens the draft can go on reading it after a chmod, so it is private from the start.
    mode = 0o600 if exists else 0o666
    with cleaning_up(lambda: draft.unlink(missing_ok=True)):
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as stream:
            if exists:
                _copy_access(target, draft)
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(draft, target)


def _copy_access(target: Path, draft: Path) -> None:
    """The target's owner, group, mode and access list, or less where they cannot be given."""
    old = target.stat()
    if sys.platform != "win32":
        for owner in (-1, old.st_uid):  # only root can give a file away
            with suppress(OSError):
                os.chown(draft, owner, old.st_gid)
    if sys.platform == "linux":
        with suppress(OSError):  # the list that it inherits from its folder, if any
            os.removexattr(draft, "system.posix_acl_access")
    if draft.stat().st_gid == old.st_gid:
        shutil.copystat(target, draft)
    else:  # another group must get no more than everyone has
        draft.chmod(stat.S_IMODE(old.st_mode) & ~stat.S_IRWXG | (old.st_mode & stat.S_IRWXO) << 3)
