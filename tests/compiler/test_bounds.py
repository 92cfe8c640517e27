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

# LLVM has turned each of these into a load of a whole vector.
TEMPTING = """
import sys
import cotan, cotan.numpy as jnp, numpy as np
from cotan import lax
from fuzz.checking import Settings, check

def choice_of_numbers(x):
    return [jnp.where(x[0] > x[1], x[-1], x[2]), jnp.where(x[1] != x[1], x[-1], x[1])]

def guard_that_is_known_in_the_last_vector(x):
    y, backward = cotan.vjp(lambda x: lax.reduce_window(x, -np.inf, lax.max, (2,), (1,), "SAME"), x)
    return [y, *backward(y)]

def gaps_in_a_strided_load(x):
    return [jnp.pad(x, 9)[::stride] * 2 for stride in (2, 5, 8)]

def sum_under_the_mask_of_its_load(x):
    return [x @ jnp.broadcast_to(x[:1, None], (len(x), 2))]

for function in (
    choice_of_numbers, guard_that_is_known_in_the_last_vector, gaps_in_a_strided_load, sum_under_the_mask_of_its_load
):
    for dtype, size in [("float32", n) for n in (7, 15, 16)] + [("float64", n) for n in (7, 8, 65)]:
        print(function.__name__, dtype, size, flush=True)
        program = lambda x: {"equal": function(x.astype(dtype))}
        for given in {dtype, "float32"}:
            check(program, [np.arange(size, dtype=given) % 5], Settings(sys.argv[1], fence_temporaries=True))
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


@pytest.mark.parametrize("target", ["host", "512"])
def test_llvm_is_kept_from_widening_loads(target, run):
    done = run(TEMPTING, target)
    assert done.returncode == 0, (done.stdout[-70:], done.stderr[-2000:])


def test_a_fence_stops_an_overrun_inside_the_arena(run):
    assert run(OVERRUN, "open").returncode == 0
    assert -run(OVERRUN, "fenced").returncode in (signal.SIGSEGV, signal.SIGBUS)
