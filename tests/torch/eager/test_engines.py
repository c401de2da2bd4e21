"""Engines and optimizers that are too slow to start, or too large to install, for CI."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.torch.eager.steps import Stack, torch

pytestmark = pytest.mark.skipif("TEST_ENGINES" not in os.environ, reason="scripts/test-engines runs it")


@pytest.mark.parametrize("engine", ["fsdp1", "fsdp2-offloaded", "tensor-parallel", "zero2", "zero3"])
def test_two_processes_train_as_they_do_without_a_budget(tmp_path, engine):
    command = [sys.executable, "-m", "tests.torch.eager.engines", engine, str(tmp_path / "store")]
    how = {"cwd": Path(__file__).parents[3], "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}}
    ranks = [subprocess.Popen([*command, str(rank)], text=True, stdout=subprocess.PIPE, **how) for rank in range(2)]
    try:
        for found in [json.loads(rank.communicate(timeout=300)[0].splitlines()[-1]) for rank in ranks]:
            assert found["losses"] == pytest.approx(found["expected"], rel=1e-5)
            assert not found["held"] if engine == "zero3" else found["recomputed"]
    finally:
        for rank in ranks:
            rank.kill()


def test_an_8_bit_optimizer_is_charged_the_state_that_it_makes():
    import bitsandbytes

    from planner.torch.eager.resident import optimizer_needs

    model = Stack(head=torch.nn.Linear(32, 8192))
    optimizer = bitsandbytes.optim.AdamW8bit(model.parameters())
    state_bytes, temporary_bytes = optimizer_needs(optimizer, [], torch.device("cpu"))
    model(torch.randn(4, 32)).sum().backward()
    optimizer.step()
    made = {id(item): item for state in optimizer.state.values() for item in state.values() if torch.is_tensor(item)}
    assert state_bytes == pytest.approx(sum(item.nbytes for item in made.values()), rel=0.01)
    assert temporary_bytes == 0
