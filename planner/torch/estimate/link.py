"""The link to the host, as a second timeline beside the recorder's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .. import compat
from ..eager.offloading.link import Link
from ..eager.offloading.offloader import COPY_HOST_US
from .recorder import Recorder


class ModelledLink(Link):
    has_contents = False

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(None, torch.device("meta"))
        self.recorder = recorder

    def pin(self, size: int) -> torch.Tensor:
        with compat.modes_off():
            return torch.empty(size, dtype=torch.uint8, device="meta")

    def copy(self, on_card: torch.Tensor, pieces: Sequence[torch.Tensor], is_to_host: bool) -> Any:
        """It starts once the link is free, and the kernels before it have run."""
        recorder = self.recorder
        recorder.host_us += COPY_HOST_US
        start_us = max(recorder.link_us, recorder.card_us, recorder.host_us)
        recorder.link_us = start_us + 1e6 * on_card.nbytes / recorder.device.host_link_bytes_per_s
        return recorder.link_us

    def wait(self, copy: Any) -> None:
        self.recorder.card_us = max(self.recorder.card_us, copy)
