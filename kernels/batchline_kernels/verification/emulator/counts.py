"""Counts the instructions and memory transactions of a launch. None of them is a timing."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from batchline_kernels.verification.emulator.block import ATOMIC_UPDATE, Access
from batchline_kernels.verification.emulator.clocks import WGMMA
from batchline_kernels.verification.emulator.registers import WARP

SECTOR_BYTES = 32
BANKS = 32
BANK_BYTES = 4


@dataclass
class Counts:
    kernel: str
    # PTX instructions by pipe, each counted once for every warp that reaches it.
    instructions: Counter[str] = field(default_factory=Counter)
    # Sectors of global memory, summed over the warps' requests. A cache would serve some of them.
    sectors_loaded: int = 0
    sectors_stored: int = 0
    # Passes through shared memory, and how many there would be without bank conflicts.
    wavefronts: int = 0
    ideal_wavefronts: int = 0

    def add(self, accesses: list[Access]) -> None:
        for access in accesses:
            if not access.shared:
                self._add_sectors(access)
            elif access.stream < WGMMA:  # wgmma and TMA do not go through the lanes
                self._add_wavefronts(access)

    def _add_sectors(self, access: Access) -> None:
        sectors = len(np.unique(access.addresses // SECTOR_BYTES * WARP + access.threads // WARP))
        if access.kind < ATOMIC_UPDATE:
            self.sectors_loaded += sectors
        else:
            self.sectors_stored += sectors

    def _add_wavefronts(self, access: Access) -> None:
        """Count an access's passes through shared memory, with and without bank conflicts.

        A request is as many neighbouring lanes as fill the banks. Equal words are broadcast.
        """
        word_bytes = max(1 << (access.width - 1).bit_length(), BANK_BYTES)
        lanes = BANKS * BANK_BYTES // word_bytes
        distinct = np.unique(access.threads // lanes << 32 | access.addresses // word_bytes)
        words = np.zeros((access.threads.max() // lanes + 1, lanes), int)  # (requests, banks)
        np.add.at(words, (distinct >> 32, distinct % lanes), 1)
        self.wavefronts += int(words.max(axis=1).sum())
        self.ideal_wavefronts += int(words.any(axis=1).sum())
