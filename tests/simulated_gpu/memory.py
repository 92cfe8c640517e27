"""A GPU's memory, in which every access is checked for bounds, alignment and races."""

import ctypes

import numpy as np

GARBAGE = 0xCB


class Fault(Exception):
    """Something that a GPU would stop at, or that would make its results a matter of chance."""


class Region:
    """One allocation or, given `copies`, an array that each block or each thread has for itself.

    To find races, it keeps for each granule the stamp of its last write and of two of its last reads. A stamp is the
    number of barriers that a thread's block has passed, and then the number of the thread in the grid.
    """

    def __init__(self, space, address, nbytes, copies=None):
        self.space, self.address, self.nbytes = space, address, nbytes
        self.pitch = nbytes + -nbytes % 16
        if copies is None:
            self.data = np.frombuffer((ctypes.c_char * nbytes).from_address(address), np.uint8)
        else:
            self.data = np.full(copies * self.pitch, GARBAGE, np.uint8)
        self.granule, self.stamps = 8, {}

    def typed(self, dtype):
        return self.data[: self.data.size // dtype.itemsize * dtype.itemsize].view(dtype)

    def _granules(self, positions, size):
        if size < self.granule:
            self.stamps = {kind: np.repeat(stamps, self.granule // size) for kind, stamps in self.stamps.items()}
            self.granule = size
        count = size // self.granule
        return (
            positions if count == 1 else (positions[..., None] * count + np.arange(count)).reshape(len(positions), -1)
        )

    def track(self, kind, positions, size, stamps, threads):
        """Note accesses, one row of positions for each stamp, and stop if no barrier separates one from a conflict."""
        if self.space == "local" or not positions.size or (kind == "constant" and not self.stamps):
            return
        granules, stamps = self._granules(positions, size), stamps[:, None]
        others = {"write": ("write", "atomic", "read", "reread"), "atomic": ("write", "read", "reread")}
        for other in others.get(kind, ("write", "atomic")):
            if other in self.stamps and (earlier := self.stamps[other][granules]).any():
                theirs, ours = (earlier & 0xFFFFFFFF) - 1, (stamps & 0xFFFFFFFF) - 1
                ordered = (theirs == ours) | ((theirs // threads == ours // threads) & (earlier >> 32 < stamps >> 32))
                if ((earlier != 0) & (~ordered | (kind == "constant"))).any():
                    raise Fault(f"a {kind} of {self.space} memory races with another thread's {other}")
        for name, order in {"read": [("read", 1), ("reread", -1)], "constant": []}.get(kind, [(kind, 1)]):
            if name not in self.stamps:
                self.stamps[name] = np.zeros(-(-self.data.size // 8) * 8 // self.granule, np.int64)
            self.stamps[name][granules[::order].copy()] = stamps[::order].copy()

    def store(self, positions, values, stamps, threads):
        """Writes that change nothing are no race."""
        memory = self.typed(values.dtype)
        changes = (memory[positions] != values).any(1)
        self.track("write", positions[changes], values.itemsize, stamps[changes], threads)
        memory[positions] = values
        if (memory[positions] != values).any():
            raise Fault(f"threads write different values to one place in {self.space} memory")

    def compare_and_swap(self, positions, expected, new):
        memory, found, waiting = self.typed(new.dtype), np.empty_like(new), np.arange(len(new))
        while waiting.size:
            found[waiting] = memory[positions[waiting]]
            waiting = waiting[found[waiting] == expected[waiting]]
            winners = np.unique(positions[waiting], return_index=True)[1]
            memory[positions[waiting[winners]]] = new[waiting[winners]]
            waiting = np.delete(waiting, winners)
        return found
