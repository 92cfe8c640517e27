"""Running one program under some settings, and comparing what it gives with the oracles."""

import contextlib
import warnings
from typing import NamedTuple
from unittest import mock

import numpy as np
from fences import fences
from meshes import mesh_of, put

import cotan
from cotan._backends.cpu.executable import Lowering
from cotan._compiler import planning, product_tiles, schedule, streaming, tiling
from cotan._core import config
from cotan.interpreters import partial_eval as pe
from fuzz import coverage, libraries

TOLERANCES = {1: 0.26, 2: 2e-2, 4: 1e-4, 8: 1e-8}  # by the bytes in one real number
_MINIATURE = [
    *[(module, {"TASK_CYCLES": 40}) for module in (schedule, planning, product_tiles, tiling)],
    (schedule, {"LONGEST_CHAIN": 64}),
    (tiling, {"_TILE_BYTES": 512, "_TERMS_PER_TASK": 32}),
    (streaming, {"_LARGE": 512}),
    (Lowering, {"variant": "miniature"}),
]


class Settings(NamedTuple):
    target: str = "host"
    threads: int = 1
    donate: bool = False
    twice: bool = False  # a second call of a jitted function takes a shorter path
    x64: bool = True
    eager: bool = False
    symbolic: tuple | None = None  # `jit`'s symbolic_shapes
    mesh: dict | None = None  # the size of each axis
    specs: tuple = ()  # how each argument lies on the mesh
    miniature: bool = False  # whether thresholds are lowered, so that small arrays are tiled and shared among threads
    fence: str = "end"
    fence_temporaries: bool = False
    oracle: str = ""  # "jax" or "untransformed", which judges as well as the interpreter
    gpu: bool = False  # the simulated one, or with COTAN_TEST_GPU=1 the machine's own

    def jit(self, function, donated=0):
        options = {"symbolic_shapes": self.symbolic} if self.symbolic else None
        return cotan.jit(function, donate_argnums=tuple(range(donated)), compiler_options=options)


class Mismatch(AssertionError):
    pass


class OracleFailed(Exception):
    """JAX refused a program, so it has no opinion."""


def compare(ours, theirs, comparison, flushed=False):
    """Check one result. NaN equals NaN, and a comparison is one of these:

    - "equal": equal numbers.
    - "bits": equal numbers, and zeros of the same sign.
    - "close": within a tolerance of each element, or of 1.
    - "norm": within a tolerance of the largest element, or of 1.

    If `flushed`, the oracle may have replaced subnormal numbers by zero.
    """
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        raise Mismatch(f"{ours.dtype}{ours.shape} should be {theirs.dtype}{theirs.shape}")
    if ours.tobytes() == theirs.tobytes():
        return
    if not cotan.dtypes.issubdtype(ours.dtype, np.inexact):
        wrong = ours != theirs
    else:
        info = cotan.numpy.finfo(ours.dtype)
        a, b = (np.stack([x.real, x.imag]) if x.dtype.kind == "c" else x[None] for x in (ours, theirs))
        a, b = a.astype(float), b.astype(float)
        sizes = np.where(np.isfinite(b), abs(b), 0).max(0)
        scale = {"close": sizes + 1, "norm": sizes.max(initial=0) + 1}.get(comparison, 0)
        right = (a == b) | (np.isnan(a) & np.isnan(b)) | (abs(a - b) <= TOLERANCES[info.dtype.itemsize] * scale)
        if comparison == "bits":
            right &= (np.signbit(a) == np.signbit(b)) | np.isnan(b)
        if flushed:
            right |= (b == 0) & (a != 0) & (abs(a) <= (2.0**-1022 if info.bits == 64 else 2.0**-126))
        wrong = ~right.all(0)
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0].tolist())
        raise Mismatch(f"{wrong.sum()} of {wrong.size} {ours.dtype} differ; at {at}, {ours[at]} should be {theirs[at]}")


def _compare_all(found, expected, oracle):
    for comparison, results in expected.items():
        pairs = zip(cotan.tree.leaves(found[comparison]), cotan.tree.leaves(results), strict=True)
        for number, (ours, theirs) in enumerate(pairs):
            try:
                for shard in ours.addressable_shards:
                    compare(np.asarray(shard.data), np.asarray(theirs)[shard.index], comparison, oracle == "JAX")
            except Mismatch as error:
                raise Mismatch(f"Against {oracle}, in result {number} of {comparison!r}: {error}") from None


def _placed(args, settings):
    if settings.mesh:
        return [put(x, mesh_of(**settings.mesh), *spec) for x, spec in zip(args, settings.specs, strict=True)]
    return [cotan.numpy.array(x) for x in args]


def _traced(function, args):
    """The live part of what a jitted function records, and a function that runs it."""
    traced = function.trace(*args)
    jaxpr = pe.dce_closed_jaxpr(traced.jaxpr, [True] * len(traced.jaxpr.outvars), True)[0]
    return jaxpr, lambda *args: cotan.tree.unflatten(cotan.tree.structure(traced.out_info), jaxpr(*args))


def _interpreted(function, args):
    with config.interpret(True), cotan.default_device(cotan.devices("cpu")[0]):
        return cotan.tree.map(np.asarray, function(*map(cotan.numpy.asarray, args)))


def _on_jax(function, args, x64):
    import jax

    with jax.enable_x64(x64):
        try:
            # XLA would otherwise skip some roundings to narrow floats.
            jitted = jax.jit(function, compiler_options={"xla_allow_excess_precision": False})
            return jax.tree.map(np.asarray, jitted(*args))
        except Exception as error:
            raise OracleFailed from error


@contextlib.contextmanager
def _on_gpu(miniature):
    import pytest
    import simulated_gpu.machine

    with simulated_gpu.gpus(), cotan.default_matmul_precision("highest"), pytest.MonkeyPatch.context() as patch:
        if miniature:
            simulated_gpu.machine.shrunken(patch, 1)
        try:
            yield
        except NotImplementedError as error:
            if "CPU" not in str(error):  # or else it is one of the few operations that a GPU refuses
                raise


@contextlib.contextmanager
def applied(settings):
    with contextlib.ExitStack() as stack:
        for context in (
            warnings.catch_warnings(action="ignore"),  # about 64-bit types, and donated arrays that were not reused
            np.errstate(all="ignore"),
            config.enable_compilation_cache(False),
            cotan.enable_x64(settings.x64),
            config.cpu_target(settings.target),
            config.num_threads(settings.threads),
            _on_gpu(settings.miniature) if settings.gpu else fences(settings.fence, settings.fence_temporaries),
            *[mock.patch.multiple(owner, **values) for owner, values in _MINIATURE if settings.miniature],
        ):
            stack.enter_context(context)
        yield


def check(function, args, settings):
    """Compare compiled code with the oracles, and give the names of what the program covered.

    The function returns lists of arrays in a dictionary, under the comparisons that suit them.
    """
    using = lambda names: libraries.rebound(names, function.__globals__)
    afresh = lambda: lambda *args: function(*args)  # which no cache of traces has seen
    retraced = lambda: _traced(cotan.jit(afresh()), args)[1]
    with applied(settings), coverage.recording() as covered:
        jitted = settings.jit(afresh(), len(args) * settings.donate)
        jaxpr, program = _traced(jitted, _placed(args, settings))
        covered.update(coverage.names_in(jaxpr.jaxpr))
        calls = [(function if settings.eager else jitted)(*_placed(args, settings)) for _ in range(1 + settings.twice)]
        with using(libraries.one_device()) if settings.mesh else contextlib.nullcontext():
            expected = _interpreted(retraced() if settings.mesh else program, args)
        for found in calls:
            _compare_all(found, expected, "the interpreter")
        if settings.oracle == "untransformed":
            with using(libraries.untransformed()):
                _compare_all(found, _interpreted(retraced(), args), "the untransformed program")
        if settings.oracle == "jax" and not coverage.differs_from_jax(jaxpr.jaxpr):
            with using(libraries.real_jax()), contextlib.suppress(OracleFailed):
                _compare_all(found, _on_jax(afresh(), args, settings.x64), "JAX")
                covered.add("judged by JAX")
    return covered
