"""Compiled code stays inside its arrays: each is placed against a page that may not be touched."""

import subprocess
import sys

import pytest

SOURCE = """
import ctypes, mmap, sys
import numpy as np
import random_programs
from cotan._backends.cpu import allocator
from cotan._backends.cpu.executable import Executable
from cotan._core import config

def fenced(shape, dtype, nbytes):
    inside = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, inside + 2 * mmap.PAGESIZE)
    start = np.frombuffer(memory, np.uint8).ctypes.data
    for fence in start, start + mmap.PAGESIZE + inside:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    array = np.ndarray(shape, dtype, memory, mmap.PAGESIZE + (inside - nbytes if seed % 3 else 0))
    array.reshape(-1).view(np.uint8)[:] = 0xFF  # so that reading what was never written shows
    return array

def moved(array):
    copy = fenced(array.shape, array.dtype, array.nbytes)
    copy[...] = array
    return copy

call = Executable.__call__
allocator.empty = allocator.pooled = fenced
Executable.__call__ = lambda self, inputs: call(self, list(map(moved, inputs)))
with config.cpu_target(sys.argv[1]):
    for seed in range(int(sys.argv[2]), int(sys.argv[3])):
        print(seed, flush=True)
        random_programs.check(seed)
"""


@pytest.mark.parametrize("seeds", [(50_000, 50_080), pytest.param((51_000, 52_000), marks=pytest.mark.slow)])
@pytest.mark.parametrize("target", ["host", "512"])
def test_random_programs_between_fences(target, seeds, request):
    command = [sys.executable, "-c", SOURCE, target, *map(str, seeds)]
    done = subprocess.run(command, cwd=request.config.rootpath / "tests", capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout[-7:], done.stderr[-2000:])
