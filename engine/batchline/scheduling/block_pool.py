"""KV blocks with reference counts. Whole blocks can be published under a hash and found again."""

from collections import OrderedDict
from collections.abc import Sequence


class BlockPool:
    def __init__(self, num_blocks: int, block_size: int) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self._references = [0] * num_blocks
        self._empty = list(reversed(range(num_blocks)))  # a stack, so little memory is ever touched
        self._evictable: OrderedDict[int, None] = OrderedDict()  # cached but unused; oldest first
        # Requests that compute one prefix side by side each have a copy. Either all of a hash's
        # copies are in use, or it has one, which is evictable.
        self._copies: dict[bytes, list[int]] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._evictable)

    @property
    def num_in_use(self) -> int:
        return self.num_blocks - self.num_free

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def allocate(self, count: int, cached: Sequence[int] = ()) -> tuple[int, ...] | None:
        """`count` blocks, the `cached` ones first. None, and no change, if too few are free."""
        if count == 1 and self._empty and not cached:  # a decode's next block: most calls
            block = self._empty.pop()
            self._references[block] = 1
            return (block,)
        shared = sum([self._references[block] > 0 for block in cached]) if cached else 0
        if count - shared > self.num_free:
            return None
        for block in cached:
            self._evictable.pop(block, None)
        fresh = self._take_several(count - len(cached))
        blocks = (*cached, *fresh)
        for block in blocks:
            self._references[block] += 1
        return blocks

    def release(self, blocks: Sequence[int]) -> None:
        # A prefix is worth more than its tail, so the tail is evicted first.
        for block in reversed(blocks):
            self._references[block] -= 1
            if self._references[block] > 0:
                continue
            if block not in self._hash_of:
                self._empty.append(block)
            elif len(self._copies[self._hash_of[block]]) == 1:
                self._evictable[block] = None
            else:
                self._unpublish(block)
                self._empty.append(block)

    def find(self, digest: bytes) -> int | None:
        copies = self._copies.get(digest)
        return copies[0] if copies else None

    def publish(self, block: int, digest: bytes) -> None:
        copies = self._copies.setdefault(digest, [])
        if block not in copies:
            copies.append(block)
            self._hash_of[block] = digest
        if (idle := copies[0]) in self._evictable:
            del self._evictable[idle]
            self._unpublish(idle)
            self._empty.append(idle)

    def _unpublish(self, block: int) -> None:
        if digest := self._hash_of.pop(block, None):
            self._copies[digest].remove(block)
            if not self._copies[digest]:
                del self._copies[digest]

    def _take_several(self, count: int) -> list[int]:
        if 0 < count <= len(self._empty):  # the same blocks as one by one, in one move
            blocks = self._empty[: -count - 1 : -1]
            del self._empty[-count:]
            return blocks
        return [self._take() for _ in range(count)]

    def _take(self) -> int:
        if self._empty:
            return self._empty.pop()
        block, _ = self._evictable.popitem(last=False)
        self._unpublish(block)
        return block
