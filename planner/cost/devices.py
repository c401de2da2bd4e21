"""The accelerators that times are estimated for. SOURCES.txt gives the source of each figure."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace

from ..support.errors import InputError, quote, suggest

_GIB = 2**30
# What a process holds outside the allocator: CUDA's context and kernels, and in a sharded run NCCL's buffers.
CONTEXT_BYTES, COLLECTIVES_BYTES = 640 * 2**20, _GIB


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

    def computing_bits(self, dtype: str, bits: int) -> int:
        """The width that operands of this type are computed at. A card before Ampere widens bfloat16 to float32."""
        return 32 if dtype == "bfloat16" and self.card and self.card.capability < 8 else bits

    def with_tf32(self) -> Device:
        """As after `torch.set_float32_matmul_precision("high")`."""
        if self.card is None or self.card.capability < 8:
            raise InputError(f"device {quote(self.name)} has no TF32")
        return self if self.tf32 else replace(self, name=self.name + _TF32, tf32=True)


_TF32 = "+tf32"
# TFLOP/s in 16 bits, TF32 and float32; GB/s of memory and of the link; GiB; capability; achieved shares.
_DATA_SHEETS = {
    "a100": (312, 156, 19.5, 2039, 300, 79.15, 8.0, 0.70, 0.86),
    "a100-40gb": (312, 156, 19.5, 1555, 300, 39.39, 8.0, 0.70, 0.86),
    "a100-pcie": (312, 156, 19.5, 1935, 32, 79.15, 8.0, 0.70, 0.86),
    "a100-pcie-40gb": (312, 156, 19.5, 1555, 32, 39.39, 8.0, 0.70, 0.78),
    "h100": (989, 494.5, 67, 3350, 450, 79.1, 9.0, 0.72, 0.71),
    "h100-pcie": (756, 378, 51, 2000, 64, 79.1, 9.0, 0.60, 0.71),
    "h100-nvl": (835, 417.5, 60, 3900, 64, 93.0, 9.0, 0.60, 0.71),
    "h200": (989, 494.5, 67, 4800, 450, 139.7, 9.0, 0.72, 0.71),
    "h800": (989, 494.5, 67, 3350, 200, 79.1, 9.0, 0.72, 0.71),
    "h20": (148, 74, 44, 4000, 450, 95.0, 9.0, 0.90, 0.71),
    "gh200": (989, 494.5, 67, 4000, 450, 94.5, 9.0, 0.72, 0.71),
    "b200": (2250, 1125, 75, 8000, 900, 178.3, 10.0, 0.70, 0.71),
    "mi300x": (1307.4, 653.7, 163.4, 5300, 448, 191.9, 9.4, 0.50, 0.71),
    "l40s": (362, 183, 91.6, 864, 32, 44.3, 8.9, 0.60, 0.50),
    "l4": (121, 60, 30.3, 300, 32, 21.95, 8.9, 0.47, 0.29),
    "a10": (125, 62.5, 31.2, 600, 32, 21.98, 8.6, 0.60, 0.50),
    "a10g": (70, 35, 35, 600, 32, 21.98, 8.6, 0.90, 0.60),
    "a40": (149.7, 74.8, 37.4, 696, 32, 44.3, 8.6, 0.70, 0.60),
    "a6000": (154.8, 77.4, 38.7, 768, 32, 47.4, 8.6, 0.70, 0.60),
    "v100": (125, 15.7, 15.7, 900, 150, 31.7, 7.0, 0.70, 0.93),
    "v100-16gb": (125, 15.7, 15.7, 900, 150, 15.77, 7.0, 0.70, 0.93),
    "v100-pcie": (112, 14, 14, 900, 16, 31.7, 7.0, 0.70, 0.93),
    "v100-pcie-16gb": (112, 14, 14, 900, 16, 15.77, 7.0, 0.70, 0.93),
    "t4": (65, 8.1, 8.1, 300, 16, 14.56, 7.5, 0.47, 0.47),
    "rtx3060": (25.5, 12.7, 12.7, 360, 32, 11.6, 8.6, 0.90, 0.60),
    "rtx3090": (71.2, 35.6, 35.6, 936, 32, 23.56, 8.6, 0.90, 0.60),
    "rtx4060": (30.2, 15.1, 15.1, 272, 16, 7.6, 8.9, 0.90, 0.60),
    "rtx4070": (58.3, 29.1, 29.1, 504, 32, 11.6, 8.9, 0.90, 0.60),
    "rtx4080": (97.5, 48.7, 48.7, 717, 32, 15.57, 8.9, 0.90, 0.60),
    "rtx4090": (165.2, 82.6, 82.6, 1008, 32, 23.61, 8.9, 0.90, 0.60),
    "rtx5090": (210, 105, 105, 1792, 64, 31.37, 12.0, 0.90, 0.60),
}
DEVICES = {
    name: Device(
        name, half * 1e12, single * 1e12, memory * 1e9, Card(int(gib * _GIB), level, tf32 * 1e12, link * 1e9, *shares)
    )
    for name, (half, tf32, single, memory, link, gib, level, *shares) in _DATA_SHEETS.items()
}
DEFAULT_DEVICE = DEVICES["a100"]

_DECORATION = re.compile(r"nvidia|geforce|tesla|amd|instinct|rtx|sxm\d?|oam|hbm\de?|[\s_-]")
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
        f'Name one of {", ".join(DEVICES)}, or give its rates, as in "100TFLOPS,900GB/s".'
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
