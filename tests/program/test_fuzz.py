"""Truncated, altered and random bytes give an error or a safe program."""

import ast
import random
import subprocess
import sys
import tracemalloc

import pytest
import wire_fuzzing
from stored_programs import CASES, classifier, traced

from cotan import program as cp


@pytest.mark.parametrize("make", [classifier, lambda: traced(*CASES["cond"]), lambda: traced(*CASES["constraint"])])
def test_every_truncation_is_refused(make):
    data = cp.dumps(make())
    for length in range(len(data)):
        with pytest.raises(cp.WireError) as caught:
            cp.loads(data[:length])
        assert caught.value.kind == "InvalidArtifact"


def test_random_bytes_are_refused_in_little_memory():
    rng, data = random.Random(0), cp.dumps(classifier())
    tracemalloc.start()
    try:
        for _ in range(300):
            with pytest.raises((cp.WireError, cp.ProgramError)):
                cp.loads(data[: rng.randrange(400)] + rng.randbytes(rng.randrange(100)))
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("reads", "runs"), [(15, 1), pytest.param(600, 30, marks=pytest.mark.slow)])
def test_mutants_are_refused_or_stay_in_bounds(reads, runs):
    done = subprocess.run(
        [sys.executable, wire_fuzzing.__file__, "0", str(reads), str(runs)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    tally = ast.literal_eval(done.stdout.splitlines()[-1])
    assert tally["refused"] > 500 and tally["ran"] > 15
