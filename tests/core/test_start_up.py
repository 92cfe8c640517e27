"""What a fresh process imports, and that narrow dtypes work although `ml_dtypes` loads late."""

import itertools
import pickle
import subprocess
import sys

import jax
import ml_dtypes
import numpy as np
import pytest

import cotan
import cotan.numpy as jnp
from cotan._core import narrow_types

PRELUDE = "import sys, pickle, numpy as np, cotan as jax, cotan.numpy as jnp\n"
TRAINING = """
def loss(w, key):
    x = jax.random.normal(key, (2, 1, 6, 6))
    y = jax.nn.gelu(jax.lax.conv(x, w, (1, 1), "SAME")).reshape(2, -1)
    y = jax.lax.fori_loop(0, 3, lambda i, y: jnp.tanh(y) + i, jnp.sort(y))
    y = y.astype(jnp.float16).astype(jnp.float32) + jnp.finfo(y.dtype).eps * jnp.iinfo(jnp.int8).max
    return jnp.linalg.solve(y @ y.T + jnp.eye(2), y[:, 0]).sum()

w = jnp.ones((2, 1, 3, 3))
assert jnp.isfinite(w - 0.1 * jax.jit(jax.grad(loss))(w, jax.random.key(0))).all()
assert jax.grad(lambda x: jnp.sin(x * 2).sum())(jnp.ones(3, jnp.float16)).dtype == "float16"
assert jax.dtypes.result_type(1, jnp.int8, jnp.float16) == jnp.float16
import numpy.ma  # which makes a dtype of everything in NumPy's table of names
assert not {"ml_dtypes", "scipy"} & set(sys.modules)
"""
THREADS = """
from concurrent.futures import ThreadPoolExecutor
x, *others = ThreadPoolExecutor(4).map(lambda dtype: jnp.ones(3, dtype), ["bfloat16", jnp.bfloat16] * 2)
assert all(other.dtype == x.dtype for other in others)
"""
ARRIVALS = {
    "scalar type": "x = jnp.ones(3, jnp.bfloat16)",
    "name": "x = jnp.ones(3).astype('bfloat16')",
    "name given to NumPy": "x = np.ones(3, jnp.dtype('bfloat16'))",
    "ml_dtypes": "import ml_dtypes; x = np.ones(3, ml_dtypes.bfloat16)",
    "name, after SciPy": "import scipy.linalg; x = np.ones(3, 'bfloat16')",
    "pickle": "x = pickle.load(sys.stdin.buffer)",
    "threads": THREADS,
}
USE = """
y = jnp.multiply(x, 2.5)
assert y.dtype == jnp.bfloat16 == jax.dtypes.bfloat16 and y.tolist() == [2.5] * 3
assert (y + jnp.ones(3, "float16")).dtype == "float32" and jnp.finfo(y.dtype).nmant == 7
"""


def run(program, given=b""):
    result = subprocess.run([sys.executable, "-c", PRELUDE + program], input=given, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


def test_a_training_step_imports_neither_ml_dtypes_nor_scipy():
    run(TRAINING)


@pytest.mark.parametrize("setting", ["enable", "disable"])
def test_importing_leaves_the_garbage_collector_as_it_was(setting):
    # Python 3.12 starts with some objects frozen.
    program = f"import gc; gc.{setting}(); frozen = gc.get_freeze_count(); import cotan; cotan.nn; "
    program += "print(gc.isenabled(), gc.get_freeze_count() - frozen)"
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert printed.split() == [str(setting == "enable"), "0"]


@pytest.mark.parametrize("arrival", ARRIVALS)
def test_narrow_dtypes_work_however_they_arrive(arrival):
    run(ARRIVALS[arrival] + USE, pickle.dumps(jnp.ones(3, jnp.bfloat16)))


@pytest.mark.parametrize("name", ["float16", "float32", "complex64", "bfloat16", "float8_e5m2", "int8", "uint4"])
def test_limits_match_ml_dtypes(name):
    function = "iinfo" if "int" in name else "finfo"
    expected = getattr(ml_dtypes, function)(np.dtype(name))
    for given in (name, np.dtype(name), getattr(jnp, name)):
        found = getattr(jnp, function)(given)
        assert (found.min, found.max, found.bits) == (expected.min, expected.max, expected.bits)


@pytest.mark.parametrize("mode", ["standard", "strict"])
def test_narrow_types_promote_as_in_jax(mode):
    def promoted(library, a, b):
        with library.numpy_dtype_promotion(mode):
            try:
                return library.numpy.promote_types(a, b).name
            except ValueError:
                return None

    others = [int, float, complex, "bool", "int8", "uint8", "uint64", "float16", "float32", "complex64"]
    for a, b in itertools.product(narrow_types.KINDS, [*narrow_types.KINDS, *others]):
        assert promoted(cotan, a, b) == promoted(jax, a, b), (a, b)
