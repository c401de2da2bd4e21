"""Sizes, shares and times as people type and read them."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from fractions import Fraction

from . import limits
from .errors import InputError, quote

_NUMBER = r"([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})(?:e\+?([0-9]{1,2}))?"
_SIZE = re.compile(rf"{_NUMBER}\s*(?:([kmgtp])(i?)(b?)|b|bytes?)?")
_SHARE = re.compile(rf"\+?{_NUMBER}\s*%")
_THOUSANDS = re.compile(r"[0-9]{1,3}(?:,[0-9]{3}){2,}")
_MOST_MORE_DIGITS = 3  # beyond these, the exact figure is easier to read


def parse_size(text: str) -> int:
    """Bytes. "GB" is decimal; "GiB" and a bare "g" are binary."""
    bare = text.strip().lower().replace("_", "")
    match = _SIZE.fullmatch(bare.replace(",", "") if _THOUSANDS.fullmatch(bare) else bare)
    if not match:
        hint = " Write the number with a decimal point and no commas." if "," in text else ""
        raise InputError(f"cannot read the size {quote(text)}. Examples: 123456, 24GiB, 24 GB, 24g.{hint}")
    digits, exponent, prefix, binary, suffix = match.groups()
    unit = (1000 if suffix and not binary else 1024) ** ("kmgtp".index(prefix) + 1) if prefix else 1
    size = Fraction(digits) * 10 ** int(exponent or 0) * unit
    if not prefix and size.denominator != 1:
        raise InputError(f"{quote(text)} is not a whole number of bytes. Add a unit, as in {digits}GiB, or a % sign.")
    if size > limits.TOTAL_BYTES:
        raise InputError(f"the size {quote(text)} is above the limit of {format_bytes(limits.TOTAL_BYTES)}")
    return int(size)


def means_lowest(budget: object) -> bool:
    """Whether a budget asks for the lowest peak."""
    return isinstance(budget, str) and budget.strip().lower() == "min"


def means_device(budget: object) -> bool:
    """Whether a budget asks for all that the card leaves."""
    return isinstance(budget, str) and budget.strip().lower() == "device"


def parse_share(text: str) -> Fraction:
    """The fraction that a percentage such as "60%" stands for."""
    if not (match := _SHARE.fullmatch(text.strip().lower())):
        raise InputError(f"cannot read the percentage {quote(text)}. Example: 10%.")
    return Fraction(match[1]) * Fraction(10) ** int(match[2] or 0) / 100


def format_bytes(size: float, more_digits: int = 0) -> str:
    for power, unit in ((50, "PiB"), (40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if abs(size) >= 2**power:
            return f"{size / 2**power:.{(2 if abs(size) < 100 * 2**power else 1) + more_digits}f} {unit}"
    return f"{size:.0f} B"


def bytes_apart(*sizes: int) -> list[str]:
    """Sizes that a reader will compare, with enough digits that two which differ never look the same."""
    return _apart(sizes, format_bytes, lambda size: f"{size:,} B")


def times_apart(*times_us: float) -> list[str]:
    """Likewise for times. A nanosecond is below what a sum of floats can be trusted for."""
    return _apart([round(time_us, 3) for time_us in times_us], format_time, lambda time_us: f"{time_us:,.3f} us")


def _apart(figures: Sequence[float], spell: Callable[[float, int], str], exact: Callable[[float], str]) -> list[str]:
    def text_of(figure: float) -> str:
        alike = {other for other in figures if spell(other, 0) == spell(figure, 0)}
        for digits in range(_MOST_MORE_DIGITS + 1):
            if len({spell(other, digits) for other in alike}) == len(alike):
                return spell(figure, digits)
        return exact(figure)

    return list(map(text_of, figures))


def exact_bytes(size: int) -> str:
    return f"{format_bytes(size)} ({size:,} bytes)"


def format_time(time_us: float, more_digits: int = 0) -> str:
    for scale, unit in ((1e6, "s"), (1e3, "ms")):
        if abs(time_us) >= scale:
            return f"{time_us / scale:.{2 + more_digits}f} {unit}"
    return f"{time_us:.{1 + more_digits}f} us"


def format_change(old: float, new: float) -> str:
    if math.isclose(new, old, rel_tol=1e-12):
        return "0%"
    return f"{new / old - 1:+.2%}" if old else "new"


def host_bytes(offload: object) -> int:
    """The most host memory to offload to."""
    if isinstance(offload, str) and "%" not in offload:
        return parse_size(offload)
    if isinstance(offload, bool) or not isinstance(offload, int | float) or offload < 0 or offload % 1 != 0:
        raise InputError(f'offload is the most host memory to use, such as "32GiB", not {quote(offload)}')
    return int(offload)
