"""Compiled code equals the reference interpreter on random programs, at each vector width."""

import pytest
import random_programs

from cotan._core import config

TARGETS = ["512", "avx2", "128"]


def run(target, seeds):
    with config.cpu_target(target):
        for seed in seeds:
            try:
                random_programs.check(seed)
            except Exception as error:
                error.add_note(f"random_programs.check({seed})")
                raise


@pytest.mark.parametrize("first", range(0, 160, 20))
@pytest.mark.parametrize("target", TARGETS)
def test_random_programs(target, first):
    start = 10_000 * TARGETS.index(target) + first
    run(target, range(start, start + 20))


@pytest.mark.slow
@pytest.mark.parametrize("first", range(200, 3200, 100))
@pytest.mark.parametrize("target", TARGETS)
def test_many_random_programs(target, first):
    start = 10_000 * TARGETS.index(target) + first
    run(target, range(start, start + 100))
