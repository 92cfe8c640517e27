"""`as_text("stablehlo")`: MLIR accepts it, it uses StableHLO's own operations, and no primitive is left out."""

import gc

import numpy as np
import pytest
from meshes import mesh_of, put

import cotan
import cotan.numpy as jnp
import cotan.scipy.special
from cotan import lax
from cotan._backends.xla import pjrt
from cotan._backends.xla.writer import RULES
from cotan.extend.core import Primitive
from cotan.interpreters import mlir
from cotan.lax._builtin import Builtin

A = np.eye(20, dtype="float32")
OPERATIONS = {
    "exponential": jnp.exp,
    "dot_general": lambda a: a @ a,
    "convolution": lambda a: lax.conv(a[None], a[None], (1,), "SAME"),
    "sort": jnp.sort,
    "fft": jnp.fft.rfft,
    "reduce_window": lambda a: lax.reduce_window(a, -np.inf, lax.max, (2, 2), (2, 2), "VALID"),
    "cholesky": jnp.linalg.cholesky,
    "triangular_solve": lambda a: lax.linalg.triangular_solve(a, a),
    "gather": lambda a: a[np.array([1, 3])],
    "while": lambda a: lax.fori_loop(0, 5, lambda i, a: a * i, a),
    "case": lambda a: lax.cond(a[0, 0] > 0, jnp.sin, jnp.cos, a),
    "constant": lambda a: a.sum() + np.arange(3000.0) * (np.arange(3000) % 3 == 0),
}


def text_of(function, *args, **options):
    text = cotan.jit(function).lower(*args).as_text("stablehlo", **options)
    assert pjrt.parsed(text).operation.verify()
    return text


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_is_stablehlos_own(name):
    assert f"stablehlo.{name}" in text_of(OPERATIONS[name], A)


def test_every_primitive_has_a_rule_or_an_expansion():
    primitives = [x for x in gc.get_objects() if issubclass(type(x), Builtin)]
    shared = [x for x in primitives if not type(x).__module__.startswith("cotan._backends.cuda")]
    found = {x.name for x in shared if x not in mlir.lowerings}
    # References and ragged or symbolic sizes are gone by then, and the partitioner takes out `shard_map`.
    assert found - set(RULES) <= {"get", "swap", "relabel", "shard_map", "dim_as_value"}


def test_a_primitive_with_neither_is_named():
    primitive = Primitive("mystery")
    primitive.def_abstract_eval(lambda x: x)
    with pytest.raises(NotImplementedError, match="(?s)'mystery' has no lowering.*register_lowering.*test_text.py"):
        text_of(lambda x: primitive.bind(x), A)
    mlir.register_lowering(primitive, mlir.lower_fun(jnp.tanh, False))
    assert "stablehlo.tanh" in text_of(lambda x: primitive.bind(x), A)


def test_names_stay_text():
    name, scope = 'é" } \\ \n\r%0 = "x', {}
    exec(compile("def f(x): return x.sum()", name, "exec"), scope)
    scope["f"].__name__ = name
    assert 'loc("\\C3\\A9\\22 } \\5C \\0A' in text_of(scope["f"], A, debug_info=True)
    assert "stablehlo.all_reduce" in text_of(scope["f"], put(A, mesh_of(**{name: 2}), name))


def test_a_program_is_lowered_for_a_platform_that_is_absent():
    lowered = cotan.jit(jnp.sin, donate_argnums=0).trace(A).lower(lowering_platforms=("tpu",))
    assert lowered.as_text() == lowered.compiler_ir() == lowered.as_text("stablehlo")
    assert "tensor<20x20xf32> {jax.buffer_donor = true}" in lowered.as_text()


def test_precision_reaches_the_text():
    assert "precision DEFAULT" in text_of(lambda a: a @ a, A)
    with cotan.default_matmul_precision("float32"):
        assert "precision HIGHEST" in text_of(lambda a: a @ a, A)
