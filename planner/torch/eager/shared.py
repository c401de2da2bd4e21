"""What the steps of one runtime on one device have in common."""

from __future__ import annotations

from collections import deque
from typing import Any, cast

from .costs import Costs
from .device import RuntimeDevice
from .guards import Guards
from .offloading.offloader import Offloader
from .op_calls import OpCall
from .patterns import Patterns
from .restoring import Unpacker
from .room import Room
from .switches import Switches
from .tracker import Tracker
from .wrapped import Shards

MOST_CALLS = 1024  # with no backward pass


class Shared:
    def __init__(self, device: RuntimeDevice, patterns: Patterns, switches: Switches) -> None:
        self.device = device
        self.room = Room(Tracker(device.torch_device), Costs(device.rates()), patterns)
        self.guards = Guards(self.room)
        self.unpacker = Unpacker(self.room, self.guards)
        self.switches, self.has_partitioned_weights = switches, False
        self.shards: Shards | None = None
        self.op_calls: dict[Any, OpCall] = {}
        self.weight_shapes: frozenset[tuple[int, ...]] = frozenset()
        # The sequence numbers of the autograd nodes that each call of the model has made. Some are of earlier steps.
        self.calls: deque[range] = deque(maxlen=MOST_CALLS)

    @property
    def offloader(self) -> Offloader | None:
        return cast(Offloader | None, self.room.host)
