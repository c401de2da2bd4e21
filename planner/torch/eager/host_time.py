"""What each way of running a step costs the host. A card waits for the host whenever its kernels are quicker.

Each figure is a multiple of eager's host time for the same ops. `benchmarks/host_time.py` measures them, and prints
them beside these constants.
"""

from __future__ import annotations

from typing import NamedTuple

HOST_US = 10.0  # eager's, for one op: Python, autograd and the launch


class HostCost(NamedTuple):
    forward: float
    backward: float  # with the ops that run again


EAGER = HostCost(1.0, 1.0)
CHECKPOINTED = HostCost(1.5, 1.4)  # by `torch.utils.checkpoint`
TAPED = HostCost(2.6, 1.0)
BORROWED = HostCost(1.7, 1.0)  # a stock block, on a tape that it has borrowed
