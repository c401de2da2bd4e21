import errno
import gzip
import os
import signal
import subprocess
import sys

import pytest

from planner.formats.output import check_writable, write_text
from planner.support.errors import PlannerError


@pytest.mark.parametrize(
    ("fault", "raised"),
    [(OSError(errno.ENOSPC, "No space left on device"), PlannerError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failed_write_leaves_the_old_file_and_nothing_else(fault, raised, tmp_path, monkeypatch):
    def fail(_descriptor):
        raise fault

    (tmp_path / "plan.json").write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(raised):
        write_text(tmp_path / "plan.json", "new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"plan.json": "old"}


def test_a_replaced_file_keeps_its_links_and_mode(tmp_path):
    real, link = tmp_path / "real.json", tmp_path / "link.json"
    real.touch(mode=0o600)
    link.symlink_to(real)
    write_text(link, "new")
    assert (link.is_symlink(), real.read_text(), real.stat().st_mode & 0o777) == (True, "new", 0o600)


def test_a_gz_name_is_compressed(tmp_path):
    write_text(tmp_path / "plan.json.gz", "é")
    assert gzip.decompress((tmp_path / "plan.json.gz").read_bytes()) == "é".encode()


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(PlannerError, match=r"absent.plan\.json: cannot be written: No such file"):
        write_text(tmp_path / "absent" / "plan.json", "")


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc, modes and signals")


@on_linux
@pytest.mark.parametrize("name", ["/dev/fd/{}", "/proc/self/fd/{}", "/proc/thread-self/fd/{}", "/dev/fd/../fd/{}"])
@pytest.mark.parametrize("is_linked", [False, True])
def test_a_descriptor_is_written_to_where_it_stands(name, is_linked, tmp_path):
    with open(tmp_path / "job.log", "wb", buffering=0) as log:
        path = name.format(log.fileno())
        if is_linked:
            (tmp_path / "link").symlink_to(path)
        log.write(b"before, ")
        write_text(tmp_path / "link" if is_linked else path, "plan")
        log.write(b", after")
    assert (tmp_path / "job.log").read_text() == "before, plan, after"


@on_linux
@pytest.mark.parametrize("name", ["/dev/stdout", "/dev/stderr", "/proc/{pid}/fd/{log}"])
def test_a_job_keeps_its_log(name, tmp_path):
    code = "import sys, planner.text as t; print(1); t.write_text(sys.argv[1], '2'); print(3)"
    with open(tmp_path / "job.log", "a") as log:
        path = name.format(pid=os.getpid(), log=log.fileno())
        subprocess.run([sys.executable, "-c", code, path], stdout=log, stderr=log, check=True)
    assert (tmp_path / "job.log").read_text() == "1\n23\n"


@on_linux
def test_a_descriptor_that_is_open_for_reading_is_refused(tmp_path):
    (tmp_path / "graph.json").touch()
    with open(tmp_path / "graph.json") as file, pytest.raises(PlannerError, match="cannot be written"):
        check_writable(f"/dev/fd/{file.fileno()}")


@on_linux
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_a_draft_is_never_more_readable_than_its_target(mode, tmp_path, monkeypatch):
    target, modes = tmp_path / "plan.json", []
    target.touch()
    target.chmod(mode)
    for name in ("chown", "fsync"):  # the first and the last thing done to a draft
        monkeypatch.setattr(os, name, lambda *_: modes.extend(p.stat().st_mode & 0o777 for p in tmp_path.glob(".*")))
    write_text(target, "new")
    assert (modes[0], modes[-1], target.stat().st_mode & 0o777) == (0o600, mode, mode)


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="only root can give a file away")
def test_a_replaced_file_keeps_its_owner_and_group(tmp_path):
    (target := tmp_path / "plan.json").touch()
    os.chown(target, 1234, 5678)
    write_text(target, "new")
    assert (target.stat().st_uid, target.stat().st_gid) == (1234, 5678)


@on_linux
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_during_the_write_leaves_the_old_file_and_nothing_else(name, tmp_path):
    (tmp_path / "plan.json").write_text("old")
    code = (
        f"import os, signal, sys, planner.text as t; signal.signal(signal.{name}, signal.SIG_DFL); "
        f"os.fsync = lambda _: os.kill(os.getpid(), signal.{name}); t.write_text(sys.argv[1], 'new')"
    )
    done = subprocess.run([sys.executable, "-c", code, tmp_path / "plan.json"], check=False)
    assert done.returncode == -getattr(signal, name)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"plan.json": "old"}


def test_writing_leaves_the_signal_handlers_as_they_were(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    write_text(tmp_path / "plan.json", "new")
    assert signal.getsignal(signal.SIGTERM) is before
