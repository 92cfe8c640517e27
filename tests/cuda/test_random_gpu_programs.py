"""Random programs on the simulated GPU give exactly what the reference interpreter does."""

import pytest
import random_programs
from simulated_gpu.machine import shrunken
from simulated_gpu.programs import check

import cotan


@pytest.mark.parametrize("seed", [*range(48), *(pytest.param(n, marks=pytest.mark.slow) for n in range(48, 1500))])
def test_random_program(seed, monkeypatch):
    if seed % 2:
        shrunken(monkeypatch, seed // 2)
    with cotan.enable_x64(True):
        function, args = random_programs.make(seed)
    donated = range(len(args) * (seed % 5 == 0))
    check(function, args, capability=90 if seed % 7 < 3 else 80, donated=donated, any_size=seed % 3 == 0)
