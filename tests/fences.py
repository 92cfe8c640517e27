"""Guard pages: compiled code that steps outside an array, or writes to an argument, ends the process."""

import contextlib
import ctypes
import functools
import mmap
from unittest import mock

import numpy as np

from cotan._backends import dispatch
from cotan._backends.cpu import allocator
from cotan._backends.cpu.executable import Executable, Lowering
from cotan._backends.cpu.program_code import STACK_ARENA
from cotan._compiler import sizes
from cotan._compiler.memory import buffers_of

PAGE = mmap.PAGESIZE
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def _pages(nbytes):
    return -(-nbytes // PAGE) * PAGE


def _protect(address, nbytes, access=0):
    assert _mprotect(address - address % PAGE, nbytes, access) == 0


def fenced(shape, dtype, nbytes, side):
    """An array whose "start" or "end" touches a guard page. Its bits are all set, so that reading too soon shows."""
    inside = _pages(nbytes)
    memory = mmap.mmap(-1, inside + 2 * PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    everything = np.frombuffer(memory, np.uint8)
    everything[PAGE:-PAGE] = 0xFF
    for fence in 0, PAGE + inside:
        _protect(everything.ctypes.data + fence, PAGE)
    return np.ndarray(shape, dtype, memory, PAGE + (inside - nbytes if side == "end" else 0))


class _Spread(Lowering):
    """Gives each temporary in the arena pages of its own. `guards` has the offsets of the pages between them."""

    def __init__(self, jaxpr, donated=(), *, side):
        super().__init__(jaxpr, donated)
        self.side, self.variant, self.guards = side, f"{self.variant} fenced at the {side}", []

    @functools.cached_property
    def plan(self):
        plan = super().plan
        if not sizes.are_known(plan.arena):
            return plan
        end = _pages(max(plan.arena, STACK_ARENA))  # the steps' scratch stays where it is
        for buffer in dict.fromkeys(x for step in plan.steps for x in buffers_of(step) if x.place == "arena"):
            self.guards.append(end)
            start, end = end + PAGE, end + PAGE + _pages(buffer.nbytes)
            buffer.offset = end - buffer.nbytes if self.side == "end" else start
        self.guards.append(end)
        return plan._replace(arena=end + PAGE)


class _Fenced(Executable):
    def __init__(self, lowering, side):
        super().__init__(lowering)
        self.side, self.guards = side, lowering.guards if isinstance(lowering, _Spread) and lowering.plan else []
        self.constants = [self._moved(x, writable=False) for x in self.constants]

    def _moved(self, array, writable):
        copy = fenced(array.shape, array.dtype, array.nbytes, self.side)
        copy[...] = array
        if not writable:
            _protect(copy.ctypes.data, _pages(copy.nbytes), mmap.PROT_READ)
        return copy

    def __call__(self, inputs):
        return super().__call__([self._moved(x, n in self.donated) for n, x in enumerate(inputs)])

    def run(self, inputs, outputs):
        arena = [fenced(self.arena, np.uint8, self.arena, "start" if self.guards else self.side)] if self.arena else []
        for offset in self.guards:
            _protect(arena[0].ctypes.data + offset, PAGE)
        self.native(self.descriptor, self.callbacks, *inputs, *self.constants, *outputs, *arena)


@contextlib.contextmanager
def fences(side="end", temporaries=False):
    """Fence the arguments, constants, results and arena of what is compiled meanwhile.

    With `temporaries`, each array in the arena is fenced too, and so they no longer share memory.
    """
    lower = functools.partial(_Spread, side=side) if temporaries else dispatch.lower
    with (
        mock.patch.multiple(dispatch, Executable=functools.partial(_Fenced, side=side), lower=lower),
        mock.patch.object(allocator, "empty", functools.partial(fenced, side=side)),
    ):
        yield
