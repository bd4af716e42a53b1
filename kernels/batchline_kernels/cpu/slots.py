"""From a sequence's keys to their slots in a paged cache."""

from numba import njit


@njit(inline="always")
def fill_slots(slots, blocks, block_size, first, end):
    """The slots of the keys from `first` on. Places from `end` on repeat the last readable one."""
    block, offset = divmod(first, block_size)
    for index in range(len(slots)):
        if first + index < end:
            slots[index] = blocks[block] * block_size + offset
        else:
            slots[index] = slots[index - 1]
        offset += 1
        if offset == block_size:
            block += 1
            offset = 0
