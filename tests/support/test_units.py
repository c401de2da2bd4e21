from fractions import Fraction

import pytest

from planner.support.errors import InputError
from planner.support.units import bytes_apart, format_bytes, format_time, parse_share, parse_size, times_apart


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("123456", 123456),
        ("24GiB", 24 * 2**30),
        ("24 GB", 24 * 10**9),
        ("24g", 24 * 2**30),
        (" 1.5 mib ", 3 * 2**19),
        ("2e9", 2 * 10**9),
        ("1,000,000", 10**6),
        ("40802189319", 40802189319),
        ("9007199254740993 bytes", 2**53 + 1),
    ],
)
def test_a_size_is_read_exactly(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,5 GB", "decimal point"),
        ("0.6", "Add a unit"),
        ("-1", "Examples"),
        ("24 gigs", "Examples"),
        ("1e99", "limit"),
    ],
)
def test_an_unclear_size_is_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_size(text)


def test_a_share_needs_its_percent_sign():
    assert parse_share("12.5 %") == Fraction(1, 8)
    with pytest.raises(InputError, match="10%"):
        parse_share("10")


def test_figures_that_differ_get_the_digits_that_tell_them_apart():
    assert bytes_apart(2**30, 2**30 + 2**20, 2**20, 2**20) == ["1.000 GiB", "1.001 GiB", "1.00 MiB", "1.00 MiB"]
    assert bytes_apart(2**30, 2**30 + 1) == ["1,073,741,824 B", "1,073,741,825 B"]
    assert times_apart(1500, 1501, 0.1 + 0.2, 0.3) == ["1.500 ms", "1.501 ms", "0.3 us", "0.3 us"]


def test_figures_are_shown_in_the_largest_unit_that_fits():
    assert [*map(format_bytes, (0, 1023, 1536, 200 * 2**20))] == ["0 B", "1023 B", "1.50 KiB", "200.0 MiB"]
    assert [*map(format_time, (12, 1500, 2e6))] == ["12.0 us", "1.50 ms", "2.00 s"]
