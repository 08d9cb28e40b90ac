"""Keeps a virtual machine's free memory backed by its host, in pages of both sizes.

Such a machine gives back each free block of 2 MiB or more within seconds, and a write into one then
takes several times as long. Which contender meets those blocks is luck, and the slower one more so.
"""

from __future__ import annotations

import mmap

STRETCH = 256 << 10


def _map(size: int, advice: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    memory.madvise(advice)
    return memory


def _touch(memory: mmap.mmap) -> None:
    memory[:: mmap.PAGESIZE] = b"\1" * (len(memory) // mmap.PAGESIZE)


class BackedMemory:
    def __init__(self, size: int) -> None:
        self._size = (size // STRETCH + 1) * STRETCH
        self._small = _map(self._size, mmap.MADV_NOHUGEPAGE)

    def renew(self) -> None:
        """Leaves `size` bytes free in small pages, for good, and in huge pages, for a moment.

        One page of each stretch is kept, so that the others never join into a block that is large
        enough to be given back.
        """
        _touch(self._small)
        for start in range(0, self._size, STRETCH):
            self._small.madvise(mmap.MADV_DONTNEED, start + mmap.PAGESIZE, STRETCH - mmap.PAGESIZE)
        with _map(self._size, mmap.MADV_HUGEPAGE) as huge:
            _touch(huge)
