"""What each way of running a step costs the host. A card waits for the host whenever its kernels are quicker.

Each figure is a multiple of eager's host time for the same ops. `benchmarks/host_time.py` measures them, and prints
them beside these constants.
"""

from __future__ import annotations

from typing import NamedTuple

HOST_US = 10.0  # eager's, for one op: Python, autograd and the launch


class HostCost(NamedTuple):
    forward: float
    backward: float  # for each op, also one that runs again


EAGER = HostCost(1.0, 1.0)
CHECKPOINTED = HostCost(1.6, 1.3)  # by `torch.utils.checkpoint`
TAPED = HostCost(3.3, 1.3)
BORROWED = HostCost(2.2, 1.2)  # a stock block, on a tape that it has borrowed
