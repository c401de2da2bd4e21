"""The accelerators that times are estimated for, and the names that they go by."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace

from ..support.errors import InputError, quote, suggest
from .data_sheets import DATA_SHEETS

_GIB = 2**30
# What a process holds outside the allocator: CUDA's context and kernels, and in a sharded run NCCL's buffers.
CONTEXT_BYTES, COLLECTIVES_BYTES = 640 * 2**20, _GIB
_PCIE_ACHIEVED = {16e9: 12e9, 32e9: 24e9, 64e9: 50e9}  # by the nominal rate: 16 lanes of PCIe 3.0, 4.0 and 5.0


@dataclass(frozen=True)
class Card:
    """What is known of a real card beyond its peak rates."""

    memory_bytes: int  # as CUDA reports it, which is less than the size on the box
    capability: float  # CUDA's compute capability
    tf32_flops_per_s: float
    link_bytes_per_s: float  # to other cards, one way
    tensor_share: float  # of the peak rate, that large 16-bit and TF32 products achieve
    single_share: float  # the same for float32 products

    def free_bytes(self, is_sharded: bool = False) -> int:
        """What a process that has the card to itself can hand to its allocator."""
        return self.memory_bytes - CONTEXT_BYTES - is_sharded * COLLECTIVES_BYTES

    @property
    def blas_workspace_bytes(self) -> int:
        """cuBLAS keeps this much for each thread that multiplies."""
        return 32 * 2**20 if self.capability >= 9 else 8 * 2**20 + 128 * 2**10


@dataclass(frozen=True)
class Device:
    """Peak dense rates. Without a `card`, they are taken to be achieved."""

    name: str
    half_flops_per_s: float
    single_flops_per_s: float
    bytes_per_s: float
    card: Card | None = None
    tf32: bool = False

    def flops_per_s(self, bits: int) -> float:
        if bits <= 16:
            return self.half_flops_per_s
        return self.card.tf32_flops_per_s if self.card and self.tf32 and bits == 32 else self.single_flops_per_s

    @property
    def host_link_bytes_per_s(self) -> float:
        """What copies from pinned memory achieve, one way. A card with NVLink has the PCIe of its generation."""
        if self.card is None:
            return _PCIE_ACHIEVED[32e9]
        of_its_time = 16e9 if self.card.capability < 8 else 32e9 if self.card.capability < 9 else 64e9
        return _PCIE_ACHIEVED.get(self.card.link_bytes_per_s, _PCIE_ACHIEVED[of_its_time])

    def computing_bits(self, dtype: str, bits: int) -> int:
        """The width that operands of this type are computed at. A card before Ampere widens bfloat16 to float32."""
        return 32 if dtype == "bfloat16" and self.card and self.card.capability < 8 else bits

    def with_tf32(self) -> Device:
        """As after `torch.set_float32_matmul_precision("high")`."""
        if self.card is None or self.card.capability < 8:
            raise InputError(f"device {quote(self.name)} has no TF32")
        return self if self.tf32 else replace(self, name=self.name + _TF32, tf32=True)


_TF32 = "+tf32"
DEVICES = {
    name: Device(
        name, half * 1e12, single * 1e12, memory * 1e9, Card(int(gib * _GIB), level, tf32 * 1e12, link * 1e9, *shares)
    )
    for name, (half, tf32, single, memory, link, gib, level, *shares) in DATA_SHEETS.items()
}
DEFAULT_DEVICE = DEVICES["a100"]
DEFAULT_CAPABILITY = 8.0  # that card's, for work that is for no one card

_DECORATION = re.compile(
    r"nvidia|geforce|tesla|amd|instinct|rtx|sxm\d?( ac)?|oam|hbm\de?|blackwell|workstation|edition|generation|[\s_-]"
)
_MEMORY_SIZE = re.compile(r"(?<![a-z\d])(\d{1,3}) ?gi?b?(?![a-z\d])")
_BOX_TO_REPORTED = 0.9  # a card reports at least this much of the size in its name
_RATE = re.compile(r"(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+)\s*([kmgtp]?)(flops?(?:/s)?|i?b/s|bps)")
_PREFIX_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4, "p": 5}


def parse_device(device: str | Device | None) -> Device:
    """A card by name, as nvidia-smi or people spell it, or by its rates: `100TFLOPS,900GB/s`."""
    if device is None:
        return DEFAULT_DEVICE
    if isinstance(device, Device):
        return device
    text = str(device).strip()
    if text.lower().endswith(_TF32):
        return parse_device(text[: -len(_TF32)]).with_tf32()
    if _RATE.search(text.lower()):
        return _from_rates(text)
    for known in DEVICES.values():
        if _bare(known.name) == _bare(text) and _has_named_size(known, text):
            return known
    raise InputError(
        f"device {quote(text)} is not known.{suggest(text.lower(), DEVICES)} "
        f'Give its rates, as in "100TFLOPS,900GB/s", or name one of {", ".join(DEVICES)}.'
    )


def _bare(name: str) -> str:
    return _DECORATION.sub("", _MEMORY_SIZE.sub("", name.lower()))


def _has_named_size(device: Device, text: str) -> bool:
    """A GH200's name gives the size of its host's memory."""
    stated = _MEMORY_SIZE.search(text.lower().replace("480gb", ""))
    assert device.card is not None
    return stated is None or _BOX_TO_REPORTED * int(stated[1]) <= device.card.memory_bytes / _GIB <= int(stated[1])


def _from_rates(text: str) -> Device:
    # A comma before exactly three digits and a unit, as in "2,039 GB/s", groups thousands.
    plain = re.sub(r"(?<=\d),(?=\d{3}\D)", "", text.lower())
    flops: list[float] = []
    bandwidths: list[float] = []
    for number, prefix, unit in _RATE.findall(plain):
        rate = float(number) * (1024 if unit.startswith("i") else 1000) ** _PREFIX_POWERS[prefix]
        (flops if unit.startswith("flop") else bandwidths).append(rate)
    one_of_each = len(flops) == len(bandwidths) == 1 and not _RATE.sub("", plain).strip(" ,;:@")
    if not one_of_each or not all(1 <= rate < math.inf for rate in flops + bandwidths):
        raise InputError(
            f'device {quote(text)}: give one positive FLOP rate and one bandwidth, as in "100TFLOPS,900GB/s".'
        )
    return Device(text, flops[0], flops[0], bandwidths[0])
