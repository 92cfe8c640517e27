"""NVIDIA's assembler compiles the benchmarks' kernels without spilling. `check` assembles all the others."""

import importlib
import pathlib

import pytest
from simulated_gpu import only_simulated
from simulated_gpu.machine import assemble, lowered

import cotan
import cotan.numpy as jnp
from cotan._backends.cuda.plan import Gpu

pytestmark = only_simulated

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(pathlib.Path(__file__).parents[2] / "bench")
    library, workloads, gpu_workloads = map(importlib.import_module, ("library", "workloads", "gpu_workloads"))
BUILDERS = library.WORKLOADS | {f"{name} at GPU size": build for name, build in gpu_workloads.PROGRAMS.items()}


@pytest.mark.parametrize("capability", [86, 87, 89, 100, 103, 120])
def test_the_other_targets_that_programs_can_be_built_for(capability):
    x = cotan.ShapeDtypeStruct((300, 1000), jnp.bfloat16)
    assert assemble(lowered(cotan.nn.softmax, x, gpu=Gpu(capability)).text("ptx"), capability) == 0


def _cases():
    for name in BUILDERS:
        yield pytest.param(name, 90)
        yield pytest.param(name, 80, marks=[pytest.mark.slow] * (name in library.WORKLOADS))


@pytest.mark.parametrize("name, capability", list(_cases()))
def test_no_spills(name, capability, monkeypatch):
    # The arguments are only traced, since at GPU size they would take gigabytes.
    for module in library, gpu_workloads:
        monkeypatch.setattr(module, "normal", lambda *shape, scale=1: jnp.zeros(shape))
    monkeypatch.setattr(gpu_workloads, "np", jnp)
    functions = []

    def arguments():
        function, args = BUILDERS[name]()
        functions.append(function)
        return args

    types = cotan.eval_shape(arguments)
    assert assemble(lowered(*functions, *types, gpu=Gpu(capability)).text("ptx"), capability) == 0
