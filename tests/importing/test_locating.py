import pytest

from planner.importing.locating import without_folders


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("client work/train.py:build: it failed", "train.py:build: it failed"),
        ("skipped <module 'net' from '{folder}/client work/parts/net.py'>", "skipped <module 'net' from 'net.py'>"),
        ("in /srv/someone/net.py, line 3", "in net.py, line 3"),
        (r'File "C:\Users\someone\net.py"', 'File "net.py"'),
        ("org/name tests `a / b` and/or `seq // 2`", "org/name tests `a / b` and/or `seq // 2`"),
    ],
)
def test_a_path_is_cut_to_its_file_and_other_text_stays(text, expected, tmp_path, monkeypatch):
    (tmp_path / "client work").mkdir()
    (tmp_path / "client work" / "train.py").touch()
    monkeypatch.chdir(tmp_path)
    assert without_folders(text.format(folder=tmp_path), "client work/train.py:build") == expected
