"""Running a device plan on the simulator, with each buffer checked by itself, and assembling its PTX."""

import functools
import importlib.metadata
import pathlib
import re
import subprocess
import sys
import tempfile

import ml_dtypes  # noqa: F401  (for the name "bfloat16")
import numpy as np
import pytest

import cotan
from cotan._backends.cuda import grouping, kernel_code, launching, plan, products, schedule, splitting, work
from cotan._backends.cuda.lowering import Lowering
from simulated_gpu import simulator
from simulated_gpu.memory import GARBAGE


def allocate(nbytes, content=None):
    raw = np.full(nbytes + plan.ALIGNMENT, GARBAGE, np.uint8)
    memory = raw[-raw.ctypes.data % plan.ALIGNMENT :][:nbytes]
    if content is not None:
        memory[:] = np.ascontiguousarray(content).reshape(-1).view(np.uint8)
    return memory


class Machine:
    def __init__(self, lowering, inputs):
        self.lowering, self.plan = lowering, lowering.device_plan()
        self.module, self.arena = simulator.Module(self.plan.ptx), allocate(self.plan.arena)
        self.arrays = {
            "input": [allocate(x.nbytes, x) for x in inputs],
            "constant": [allocate(x.nbytes, x) for x in lowering.constants],
            "output": [allocate(aval.nbytes) for aval in lowering.jaxpr.out_avals],
        }

    def bytes(self, memory):
        whole = self.arena[memory.offset :] if memory.place == "arena" else self.arrays[memory.place][memory.offset]
        assert whole.size >= memory.nbytes and whole.ctypes.data % plan.ALIGNMENT == 0
        return whole[: memory.nbytes]

    def _matrices(self, matrices, batches, rows, columns):
        flat = self.bytes(matrices.memory).view(matrices.dtype)[matrices.start :]
        assert matrices.leading >= (rows if matrices.transposed else columns)
        strides = matrices.batch_stride, *(matrices.leading, 1)[:: -1 if matrices.transposed else 1]
        shape = batches, rows, columns
        return np.ndarray(shape, flat.dtype, flat.view(np.uint8), 0, [n * flat.itemsize for n in strides])

    def _multiply(self, step):
        wide = "int64" if step.compute == "int32" else "float64"
        left = self._matrices(step.left, step.batches, step.rows, step.terms).astype(wide)
        right = self._matrices(step.right, step.batches, step.terms, step.columns).astype(wide)
        out = self._matrices(step.out, step.batches, step.rows, step.columns)
        out[...] = left @ right + (out if step.adds else 0)

    def _call(self, step):
        function, inputs, outputs = self.lowering.callbacks[step.number]
        args = [
            self.bytes(x)[: aval.nbytes].view(aval.storage).reshape(aval.shape) for x, aval in zip(step.inputs, inputs)
        ]
        for memory, aval, result in zip(step.outputs, outputs, function(*map(np.copy, args)), strict=True):
            self.bytes(memory)[: aval.nbytes] = allocate(aval.nbytes, np.asarray(result, aval.storage))

    def run(self, steps):
        for step in steps:
            if isinstance(step, plan.Launch):
                allocations = [(self.bytes(x).ctypes.data, x.nbytes) for x in step.buffers]
                args = [*(address for address, _ in allocations), *step.sizes]
                self.module.launch(step.kernel, step.blocks, step.threads, args, allocations)
            elif isinstance(step, plan.Branch):
                self.run(step.branches[self.bytes(step.index).view("int64")[0]])
            elif isinstance(step, plan.Loop):
                for _ in range(step.length or 0) if step.test is None else iter(lambda: self.bytes(step.test)[0], 0):
                    self.run(step.body)
            else:
                {plan.Matmul: self._multiply, plan.Callback: self._call}[type(step)](step)


def simulate(lowering, inputs):
    """A program's outputs. It must leave its inputs alone, unless they are donated."""
    inputs = [np.asarray(x) for x in inputs]
    machine = Machine(lowering, inputs)
    machine.run(machine.plan.steps)
    for number, (given, after) in enumerate(zip(inputs, machine.arrays["input"])):
        assert number in lowering.donated or after.tobytes() == given.tobytes()
    outputs = [
        own if reused is None else machine.arrays["input"][reused]
        for own, reused in zip(machine.arrays["output"], machine.plan.reused)
    ]
    return [x.view(aval.storage).reshape(aval.shape) for x, aval in zip(outputs, lowering.jaxpr.out_avals)]


def lowered(function, *args, **options):
    return Lowering(cotan.make_jaxpr(function)(*args), **options)


def interpreted(jaxpr, inputs):
    with cotan._core.config.interpret(True):
        return [np.asarray(x) for x in jaxpr(*inputs)]


@functools.cache
def _ptxas():
    if sys.platform == "darwin":
        pytest.skip("NVIDIA has no assembler for macOS")
    return next(file.locate() for file in importlib.metadata.files("nvidia-cuda-nvcc") if file.stem == "ptxas")


def assemble(ptx, capability, optimisation=3):
    """Have NVIDIA's assembler compile some PTX. Gives the bytes of registers that it spilled."""
    if not ptx:
        return 0
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "kernels.ptx").write_text(ptx)
        command = [_ptxas(), f"-arch=sm_{capability}", f"-O{optimisation}", "-v", "kernels.ptx"]
        done = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    assert done.returncode == 0 and "warning" not in done.stderr, done.stderr
    return sum(map(int, re.findall(r"(\d+) bytes spill stores", done.stderr)))


def shrunken(monkeypatch, variant):
    """Schedule for a tiny GPU, so that small programs take the paths that otherwise only huge ones do."""
    limits = {"PROCESSORS": 2, "ENOUGH_BLOCKS": 8, "LAUNCH_CYCLES": (4, 40, 400)[variant % 3], "THREADS": 64}
    limits |= {"_TILE_BYTES": 512, "_WORTH_PADDING": 0}
    if variant % 2:
        limits |= {"_NARROW": 0, "_MOST_BLOCKS": 5, "SHARED_BYTES": 600, "_LONGEST_CHAIN": 2}
    for module in (grouping, kernel_code, launching, products, schedule, splitting, work):
        for name in limits.keys() & vars(module).keys():
            monkeypatch.setattr(module, name, limits[name])
