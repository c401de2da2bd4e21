"""A worker ends with the process that started it, however that ends."""

import os
import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs signals and fork")

# The word jax spares the script the loading of PyTorch.
WAITING = "import os, time; print(os.getpid(), flush=True); time.sleep(600)  # jax"


def assert_worker_ends(code, number, folder):
    """The pipe reaches its end only once every process that shares it is gone."""
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([sys.executable, "-c", code], env=os.environ | {"TMPDIR": str(folder)}, **streams) as parent:
        worker = int(parent.stdout.readline())
        assert worker != parent.pid
        parent.send_signal(number)
        try:
            parent.communicate(timeout=120)
        except subprocess.TimeoutExpired:
            os.kill(worker, signal.SIGKILL)
            raise
    assert parent.returncode == -number


@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_the_process_that_loads_a_model_ends_with_its_parent_and_leaves_no_file(name, tmp_path):
    (script := tmp_path / "train.py").write_text(WAITING)
    (scratch := tmp_path / "scratch").mkdir()
    assert_worker_ends(f"import planner; planner.load({str(script)!r})", getattr(signal, name), scratch)
    assert list(scratch.iterdir()) == []


def test_the_background_worker_of_an_estimate_ends_with_its_parent(tmp_path):
    pytest.importorskip("torch")
    code = f"from planner.torch.estimate.background import started; started(lambda: exec({WAITING!r}))()"
    assert_worker_ends(code, signal.SIGTERM, tmp_path)
