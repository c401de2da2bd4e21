"""Run an importer in a process of its own, where users' code can neither crash this one nor print into its output."""

from __future__ import annotations

import gc
import importlib
import json
import logging
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from ..support import errors
from ..support.collector import collector_paused
from ..support.termination import end_with_parent
from .locating import is_script

# The child finds this very package first, under a name that leaves `planner` to the user's script.
_BOOTSTRAP = (
    "import sys; sys.path.insert(0, sys.argv[1]); import recompute_planner.importing.child as child; "
    "del sys.path[0]; child.serve()"
)
_STDIN, _STDOUT, _STDERR = range(3)


def run_in_child(function: str, *, source: str, **arguments: Any) -> Any:
    """Call our `module:function` with JSON arguments, and return its JSON result or raise its PlannerError.

    However this process ends, nothing stays: the reply's file has no name, and the child ends when its input closes.
    """
    request = json.dumps([function, {"source": source, **arguments}], default=os.fspath)
    command = [sys.executable, "-P", "-c", _BOOTSTRAP, str(Path(__file__).parents[2])]
    with tempfile.TemporaryFile() as reply_file:
        with suppress(BrokenPipeError), subprocess.Popen(command, stdin=subprocess.PIPE, stdout=reply_file) as child:
            assert child.stdin is not None
            child.stdin.write(f"{request}\n".encode())
            child.stdin.flush()
            child.wait()
        reply_file.seek(0)
        if child.returncode != 0 or not (text := reply_file.read()):
            raise errors.PlannerError(f"{source}: {_describe_exit(child.returncode)}")
    reply = json.loads(text)
    if "error" in reply:
        raise getattr(errors, reply["error"], errors.PlannerError)(reply["message"])
    return reply["result"]


def serve() -> None:
    from_parent, reply_file = _take_streams()
    function, arguments = json.loads(from_parent.readline())
    end_with_parent(lambda: os.read(from_parent.fileno(), 1))
    if not is_script(arguments["source"]):
        # transformers fetches and runs code from the hub through this package, for some models without being asked.
        sys.modules["kernels"] = None  # type: ignore[assignment]
        logging.getLogger("bitsandbytes.backends").setLevel(logging.ERROR)  # it would advise installing that package
    # Importing a framework and tracing a model make millions of objects that stay, so collections find little.
    gc.set_threshold(100_000, 20, 20)
    module, _, name = function.partition(":")
    try:
        with collector_paused():
            entry = getattr(importlib.import_module(f"..{module}", __package__), name)
            gc.freeze()
        reply = {"result": entry(**arguments)}
    except errors.PlannerError as error:
        reply = {"error": type(error).__name__, "message": str(error)}
    except KeyboardInterrupt:
        os._exit(130)
    reply_file.write(json.dumps(reply).encode())
    reply_file.flush()
    sys.stdout.flush()
    sys.stderr.flush()
    # A thread that the user's script left running would keep an ordinary exit waiting.
    os._exit(0)


def _take_streams() -> tuple[BinaryIO, BinaryIO]:
    """The parent's two streams, out of the reach of the user's code, which reads nothing and prints to stderr."""
    sys.stdout.flush()
    from_parent, reply_file = os.fdopen(os.dup(_STDIN), "rb"), os.fdopen(os.dup(_STDOUT), "wb")
    reply_file.seek(0)  # a sitecustomize may have printed
    reply_file.truncate()
    os.dup2(os.open(os.devnull, os.O_RDONLY), _STDIN)
    os.dup2(_STDERR, _STDOUT)
    sys.stdout = sys.stderr
    return from_parent, reply_file


def _describe_exit(status: int) -> str:
    if status < 0:
        hint = " The machine may have run out of memory." if status == -9 else ""
        return f"the process that loads the model was ended by signal {-status}.{hint}"
    return f"the process that loads the model stopped early, with exit code {status}"
