import gzip
import io
import json
import re

import pytest

from planner.formats.text import read_json
from planner.support import limits
from planner.support.errors import InputError

DOCUMENT = {"name": "größe", "values": {"x": [1, 2]}}
TEXT = json.dumps(DOCUMENT, indent=2, ensure_ascii=False)
SAVED = {
    "plain": TEXT.encode(),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    **{encoding: TEXT.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    "gzip": gzip.compress(TEXT.encode()),
    "gzip_of_utf_16": gzip.compress(TEXT.encode("utf-16")),
    "gzip_in_two_members": gzip.compress(TEXT.encode()[:9]) + gzip.compress(TEXT.encode()[9:]),
}


@pytest.fixture
def read(tmp_path):
    def read_bytes(data):
        (tmp_path / "g.json").write_bytes(data)
        return read_json(tmp_path / "g.json")

    return read_bytes


@pytest.mark.parametrize("way", SAVED)
def test_a_file_reads_the_same_however_it_was_saved_or_piped(way, read, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(SAVED[way])))
    assert read(SAVED[way]) == read_json("-") == DOCUMENT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b" \n", "the file is empty"),
        (b'{\n"a": [1,]}', "line 2, column "),
        (b'{"a": 1,}', "Remove the comma"),
        (b"{'a': 1}", "Use straight double quotes"),
        ("{“a”: 1}".encode(), "Use straight double quotes"),
        (b'{"a": True}', "true, false and null"),
        (b"```json\n{}\n```", "Remove the Markdown fence"),
        (b"// note\n{}", "JSON has no comments"),
        (b'{"a": [1', "may have been cut short"),
        ('{"a":\u00a01}'.encode(), "invisible character"),
        (b'{"a": 1}\x1a', "line 1, column 9: not valid JSON: Extra data. There is an invisible character"),
        ('{"a": 1,\n"a": 2}'.encode("utf-16"), 'line 2, column 1: duplicate key "a"'),
        (b'{"a": {"b": 1},\n "b": "{", "\\u0061": 2}', 'line 2, column 12: duplicate key "a"'),
        (b'{"NaN": "NaN", "a": NaN}', "line 1, column 21: NaN is not a JSON number"),
        (b"[-Infinity]", "-Infinity is not a JSON number"),
        ('{\n"é": 1}'.encode("cp1252"), "line 2: byte 0xe9 is not utf-8. A JSON file in UTF-8 is expected."),
        (b"\x89PNG\r\n\x1a\n", "line 1: byte 0x89 is not utf-8"),
        (SAVED["gzip"][:-12], "the gzip data is damaged or cut short"),
        (b"[" * 200_000, "may nest at most 64 deep"),
        (b"9" * 10_000, "thousands of digits"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_broken_json_gets_the_file_the_place_and_a_hint(data, message, read):
    with pytest.raises(InputError, match=rf"g\.json: .*{re.escape(message)}"):
        read(data)


def test_a_missing_file_suggests_its_neighbour(tmp_path):
    (tmp_path / "model.json").touch()
    with pytest.raises(InputError, match=r'no such file\. Did you mean "model\.json"'):
        read_json(tmp_path / "modle.json")


def test_a_folder_cannot_be_read(tmp_path):
    with pytest.raises(InputError, match="cannot be read"):
        read_json(tmp_path)


def test_a_gzip_bomb_is_refused_though_it_is_under_the_size_limit(read):
    with pytest.raises(InputError, match="250 times its size"):
        read(gzip.compress(b"{}," * 2**20) * 20)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_past_the_size_limit_is_refused(pack, read, monkeypatch):
    monkeypatch.setattr(limits, "FILE_BYTES", 2**20)
    with pytest.raises(InputError, match="larger than the limit of 1 MiB"):
        read(pack(b" " * 2**20 + b"{}"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_ops_are_counted_before_the_file_is_parsed(encoding, read, monkeypatch):
    monkeypatch.setattr(limits, "OPS", 3)
    assert len(read(json.dumps([{"op": "op"}] * 3).encode(encoding))) == 3
    with pytest.raises(InputError, match="limit of 3 ops"):
        read(('{"op" : broken' * 9).encode(encoding))


@pytest.mark.parametrize(("item", "limit"), [(b"{},", "OBJECTS"), (b"[],", "LISTS")])
def test_ops_with_no_type_are_counted_too(item, limit, read, monkeypatch):
    monkeypatch.setattr(limits, limit, 5)
    with pytest.raises(InputError, match=f"limit of 5 {limit.lower()}"):
        read(b"[" + item * 6 + b"broken")
