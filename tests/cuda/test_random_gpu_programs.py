"""Random programs on the simulated GPU give exactly what the reference interpreter does."""

import pytest
import random_programs
from simulated_gpu.machine import assemble, lowered, shrunken
from simulated_gpu.programs import check

import cotan
from cotan._backends.cuda.plan import Gpu


@pytest.mark.parametrize("seed", [*range(72), *(pytest.param(n, marks=pytest.mark.slow) for n in range(72, 1500))])
def test_random_program(seed, monkeypatch):
    if seed % 2:
        shrunken(monkeypatch, seed // 2)
    with cotan.enable_x64(True):
        function, args = random_programs.make(seed)
    check(function, args, donated=range(len(args) * (seed % 5 == 0)), any_size=seed % 3 == 0)
