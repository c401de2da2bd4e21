import random

import pytest

from planner.cost.allocator import CachingAllocator, CardFull, ExpandableAllocator, usable_bytes

MIB = 2**20


@pytest.mark.parametrize(
    ("requested", "allocated", "reserved"),
    [
        (1, 512, 2 * MIB),
        (MIB, MIB, 2 * MIB),
        (MIB + 1, MIB + 512, 20 * MIB),
        (10 * MIB, 10 * MIB, 10 * MIB),
        (11 * MIB, 12 * MIB, 12 * MIB),  # a rest of 1 MiB is not split off
    ],
)
def test_first_request_is_rounded(requested, allocated, reserved):
    allocator = CachingAllocator()
    allocator.allocate(requested)
    assert (allocator.allocated_bytes, allocator.reserved_bytes) == (allocated, reserved)


def test_full_card_releases_whole_segments_only():
    allocator = CachingAllocator(100 * MIB)
    allocator.free(allocator.allocate(60 * MIB))
    pinning = allocator.allocate(2 * MIB)
    with pytest.raises(CardFull):
        allocator.allocate(70 * MIB)
    allocator.free(pinning)
    allocator.allocate(70 * MIB)
    assert allocator.reserved_bytes == 70 * MIB


def test_blocks_freed_in_any_order_merge_into_their_segment():
    draw, allocator = random.Random(0), CachingAllocator()
    allocator.free(allocator.allocate(1000 * MIB))
    blocks = [allocator.allocate(draw.randrange(2 * MIB, 9 * MIB)) for _ in range(100)]
    draw.shuffle(blocks)
    for block in blocks:
        allocator.free(block)
    allocator.allocate(1000 * MIB)
    assert allocator.peak_reserved_bytes == allocator.allocated_bytes == 1000 * MIB


def test_usable_memory_leaves_a_reserve():
    assert (usable_bytes(0), usable_bytes((1060 + 64) * MIB)) == (0, 1000 * MIB)


@pytest.mark.parametrize("kind", [CachingAllocator, ExpandableAllocator])
def test_only_expandable_segments_give_back_the_pages_between_tensors(kind):
    allocator = kind(420 * MIB)
    allocator.free(allocator.allocate(400 * MIB))
    blocks = [allocator.allocate(size * MIB) for size in (180, 20, 180, 20)]
    for block in blocks[::2]:
        allocator.free(block)
    if kind is CachingAllocator:
        assert allocator.split_bytes == 360 * MIB
        with pytest.raises(CardFull):
            allocator.allocate(300 * MIB)
        return
    allocator.allocate(300 * MIB)
    assert (allocator.allocated_bytes, allocator.reserved_bytes) == (340 * MIB, 340 * MIB)
    with pytest.raises(CardFull):
        allocator.allocate(100 * MIB)
    assert (allocator.allocated_bytes, allocator.peak_reserved_bytes) == (340 * MIB, 400 * MIB)
