"""Time and memory of the command on files past the limits (target: 2 s and 300 MiB), and on very long chains.

usage: python benchmarks/refusals.py [refusals|chains]
"""

from __future__ import annotations

import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, repeat
from pathlib import Path
from typing import NamedTuple

from planner.support import limits

MOST_SECONDS, MOST_MIB = 2, 300
CHAIN_OPS = 200_000
MIB = 2**20

# Files are written in pieces, because a child's peak memory counts its parent's at the fork.
Pieces = Iterable[str]


def chain_graph(ops: int, views: bool = False, backwards: bool = False) -> Iterator[str]:
    """Half the ops are forward. Each gradient op reads its forward op's input."""
    half = ops // 2
    yield '{"values": {"h0": "float32[1024]", "d0": "float32[1024]"'
    for i in range(1, half + 1):
        value = {"shape": [1024], "dtype": "float32"} | ({"view_of": f"h{i - 1}"} if views else {})
        yield f', "h{i}": {json.dumps(value)}, "d{i}": "float32[1024]"'
    yield f'}}, "inputs": ["h0"], "outputs": ["h{half}"], "grad_outputs": ["d{half}"], "gradients": ["d0"]'
    yield ', "forward": ['
    order = range(half)[:: -1 if backwards else 1]
    for i in order:
        entry = {"op": "view" if views else "sin", "inputs": [f"h{i}"], "outputs": [f"h{i + 1}"]}
        yield json.dumps(entry) + "," * (i != order[-1])
    yield '], "backward": ['
    for i in reversed(order):
        yield json.dumps({"op": "sin_grad", "inputs": [f"h{i}", f"d{i + 1}"], "outputs": [f"d{i}"]}) + "," * (
            i != order[0]
        )
    yield "]}"


def with_shape(shape: str) -> Pieces:
    return ['{"values": {"x": {"dtype": "float32", "shape": ', shape, '}}, "inputs": ["x"], "backward": []}']


def nested_blocks(depth: int) -> Pieces:
    opening = (f'{{"name": "if{level}", "op": "if", "blocks": [{{"ops": [' for level in range(depth))
    return ['{"values": {}, "forward": [', *opening, "]}]}" * depth, "]}"]


REFUSALS: dict[str, Callable[[], Pieces]] = {
    "too_large.json": lambda: repeat(" " * MIB, limits.FILE_BYTES // MIB + 1),
    "bomb_of_spaces.json.gz": lambda: repeat(" " * MIB, 1024),
    "bomb_of_objects.json.gz": lambda: chain(["["], repeat("{}," * (MIB // 3), 100), ["{}]"]),
    "too_many_ops.json": lambda: chain_graph(limits.OPS + 2000),
    "too_many_ops.json.gz": lambda: chain_graph(limits.OPS + 2000),
    "deep_lists.json": lambda: repeat("[" * MIB, 100),
    "deep_names.json": lambda: ['{"values": {}, "inputs": ', "[" * 500, "]" * 500, "}"],
    "deep_blocks.json": lambda: nested_blocks(limits.NESTING + 1),
    "long_expression.json": lambda: with_shape(f'["{"n+" * 10 * MIB}n"]'),
    "huge_product.json": lambda: with_shape(f'["{"999999999*" * 90}9"]'),
    "long_number.json": lambda: with_shape(f"[{'9' * MIB}]"),
    "high_rank.json": lambda: with_shape(f"[{'2,' * MIB}2]"),
    "too_many_steps.plan": lambda: chain(['{"schedule": {"forward": ['], repeat('"fc1",' * 1000, 15_000), ['"fc1"]}}']),
}
CHAINS: dict[str, Callable[[], Pieces]] = {
    "chain.json": lambda: chain_graph(CHAIN_OPS),
    "chain_of_views.json": lambda: chain_graph(CHAIN_OPS, views=True),
    "chain_listed_backwards.json": lambda: chain_graph(CHAIN_OPS, backwards=True),
}


class Outcome(NamedTuple):
    code: int
    seconds: float
    cpu_seconds: float
    mib: float
    message: str

    def __str__(self) -> str:
        return f"{self.seconds:6.2f} s ({self.cpu_seconds:5.2f} of CPU) {self.mib:4.0f} MiB  {self.message[-70:]}"


def was_refused_in_time(found: Outcome) -> bool:
    return found.code == 1 and "Error" not in found.message and found.seconds <= MOST_SECONDS and found.mib <= MOST_MIB


def measure(path: Path, pieces: Pieces) -> Outcome:
    with gzip.open(path, "wt", compresslevel=6) if path.suffix == ".gz" else path.open("w") as file:
        file.writelines(pieces)
    arguments = ["check", "sample:mlp"] if path.suffix == ".plan" else ["plan"]
    command = [sys.executable, "-m", "cli.main", *arguments, str(path)]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as child:
        assert child.stderr
        message = child.stderr.read().strip().rpartition("\n")[2].replace(f"error: {path}: ", "")
        _, status, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - started
    path.unlink()
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return Outcome(os.waitstatus_to_exitcode(status), seconds, cpu_seconds, usage.ru_maxrss / 1024, message)


def main(parts: list[str]) -> int:
    suites = {"refusals": (REFUSALS, was_refused_in_time), "chains": (CHAINS, lambda found: found.code == 0)}
    misses = 0
    with tempfile.TemporaryDirectory() as folder:
        for files, is_right in map(suites.__getitem__, parts):
            for name, pieces in files.items():
                found = measure(Path(folder, name), pieces())
                misses += not is_right(found)
                print(f"{'ok  ' if is_right(found) else 'MISS'} {name:28}{found}", flush=True)
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["refusals", "chains"]))
