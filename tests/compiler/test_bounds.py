"""Compiled code stays inside its arrays: each is placed against a page that may not be touched."""

import signal
import subprocess
import sys

import pytest

PROGRAMS = """
import sys
import random_programs
from fences import fences
from cotan._core import config

with config.cpu_target(sys.argv[1]):
    for seed in range(int(sys.argv[2]), int(sys.argv[3])):
        print(seed, flush=True)
        with fences("end" if seed % 3 else "start", temporaries=seed % 2):
            random_programs.check(seed)
"""

# A temporary is given room for one element too few.
OVERRUN = """
import sys
import cotan, cotan.numpy as jnp
from fences import fences
from cotan._compiler.steps import Buffer

nbytes = Buffer.nbytes.fget
Buffer.nbytes = property(lambda self: nbytes(self) - 4 * (self.size == 1001))
with fences("end", temporaries=sys.argv[1] == "fenced"):
    cotan.jit(lambda x: cotan.lax.optimization_barrier(x + 1).sum())(jnp.ones(1001))
"""


@pytest.fixture
def run(request):
    def run(source, *args):
        command = [sys.executable, "-c", source, *map(str, args)]
        return subprocess.run(command, cwd=request.config.rootpath / "tests", capture_output=True, text=True)

    return run


@pytest.mark.parametrize("seeds", [(50_000, 50_080), pytest.param((51_000, 52_000), marks=pytest.mark.slow)])
@pytest.mark.parametrize("target", ["host", "512"])
def test_random_programs_between_fences(target, seeds, run):
    done = run(PROGRAMS, target, *seeds)
    assert done.returncode == 0, (done.stdout[-7:], done.stderr[-2000:])


def test_a_fence_stops_an_overrun_inside_the_arena(run):
    assert run(OVERRUN, "open").returncode == 0
    assert -run(OVERRUN, "fenced").returncode in (signal.SIGSEGV, signal.SIGBUS)
