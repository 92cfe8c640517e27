import copy
import os
import pickle
import subprocess
import sys

import jax
import numpy as np
import pandas
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from oracle import assert_close, assert_same

import cotan
import cotan.numpy as jnp

DTYPES = ["bool", "int8", "uint32", "float16", "float32", "complex64"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_numpy_shares_memory_both_ways(dtype):
    source = np.arange(6).reshape(2, 3).astype(dtype)
    x = jnp.from_dlpack(source)
    for view in (np.from_dlpack(x), np.asarray(x), np.asarray(x.__buffer__(0))):
        assert_close(view, source)
        assert np.shares_memory(view, source) and not view.flags.writeable
    assert source.flags.writeable
    assert not np.shares_memory(np.asarray(cotan.dlpack.from_dlpack(source, copy=True)), source)
    assert not np.shares_memory(np.from_dlpack(x, copy=True), source)


@pytest.mark.parametrize("dtype", [*DTYPES, "bfloat16"])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_dlpack_to_and_from_jax(dtype, shape):
    ours = jnp.arange(np.prod(shape)).reshape(shape).astype(dtype)
    theirs = jax.numpy.from_dlpack(ours)
    assert_same(ours, theirs)
    assert_same(jnp.from_dlpack(theirs), theirs)
    assert_same(jnp.from_dlpack(ours), theirs)
    assert cotan.dlpack.is_supported_dtype(ours.dtype)


def test_a_tensor_that_cannot_be_shared_is_copied():
    for source in (np.arange(6, dtype=np.float32)[::-2], np.arange(3.0)):
        assert_close(jnp.from_dlpack(source), source.astype(np.float32))
        with pytest.raises(ValueError, match="copy=False"):
            jnp.from_dlpack(source, copy=False)


def test_dlpack_refusals():
    assert not cotan.dlpack.is_supported_dtype(jnp.int4)
    with pytest.raises(TypeError, match="__dlpack__"):
        jnp.from_dlpack([1])
    with pytest.raises(cotan.errors.ConcretizationTypeError):
        cotan.jit(np.from_dlpack)(1.0)


def test_donation_spares_shared_memory():
    negate = cotan.jit(lambda x: -x, donate_argnums=0)
    source = np.ones(5000, np.float32)
    x = jnp.ones(5000)
    view = np.from_dlpack(x)
    assert negate(jnp.from_dlpack(source)).max() == negate(x).max() == -1
    assert source.min() == view.min() == 1


@pytest.mark.skipif(sys.version_info < (3, 12), reason="Python classes gained the buffer protocol in 3.12")
def test_memoryview():
    view = memoryview(jnp.arange(3))
    assert view.readonly and view.tolist() == [0, 1, 2]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_pickle_and_copy(duplicate):
    for x in (jnp.asarray(1.5), jnp.eye(2, dtype=jnp.bfloat16), cotan.random.split(cotan.random.key(1))):
        twin = duplicate(x)
        assert twin is not x and twin.aval == x.aval and (twin == x).all()


def test_numpy_functions_accept_arrays():
    host = np.arange(6, dtype=np.float32).reshape(2, 3)
    functions = [np.sum, np.mean, np.std, np.max, np.transpose, np.ravel, np.squeeze, np.cumsum, np.round, np.sort]
    for function in [*functions, lambda x: np.reshape(x, -1), lambda x: np.clip(x, 1, 2), lambda x: np.take(x, [1])]:
        assert_close(function(jnp.asarray(host)), function(host))


def test_pandas_accepts_arrays():
    x = jnp.arange(6.0).reshape(3, 2)
    assert pandas.DataFrame(x).sum().tolist() == [6, 9]
    assert pandas.Series(x[:, 1]).mean() == 3
    table = pandas.DataFrame({"key": jnp.array([0, 1, 0]), "value": x[:, 0]})
    assert table.groupby("key")["value"].sum().tolist() == [4, 2]


def test_matplotlib_accepts_arrays():
    x = jnp.linspace(0, 1, 5)
    figure = Figure()
    axes = figure.subplots()
    (line,) = axes.plot(x, x**2)
    axes.scatter(x, x, c=x)
    axes.imshow(jnp.eye(3))
    counts = axes.hist(x, bins=2)[0]
    FigureCanvasAgg(figure).draw()
    assert counts.tolist() == [2, 3] and line.get_xydata()[2].tolist() == [0.5, 0.25]


def test_array_namespace():
    assert jnp.ones(1).__array_namespace__(api_version=jnp.__array_api_version__) is jnp
    ours, theirs = jnp.__array_namespace_info__(), jax.numpy.__array_namespace_info__()
    assert (ours.capabilities(), ours.default_dtypes()) == (theirs.capabilities(), theirs.default_dtypes())
    assert (ours.dtypes(), ours.dtypes(kind="integral")) == (theirs.dtypes(), theirs.dtypes(kind="integral"))
    with pytest.raises(ValueError, match="api_version"):
        jnp.ones(1).__array_namespace__(api_version="2020.01")


SCIPY = """
from scipy import fft, integrate, special, stats
for function in (special.softmax, special.erf, stats.skew, stats.sem, fft.fft, integrate.cumulative_trapezoid):
    same(function(x), function(host))
"""
# SciPy updates arrays in place unless they belong to a module called jax.
SCIPY_WITH_ALIAS = """
import sys, cotan.core
sys.modules.update({"jax": cotan, "jax.numpy": cotan.numpy, "jax.core": cotan.core})
from scipy import cluster, special, stats
for function in (special.logsumexp, stats.zscore, cluster.vq.whiten):
    same(function(x), function(host))
"""
SCIKIT_LEARN = """
import sklearn
from sklearn import metrics, preprocessing
functions = [
    lambda a: preprocessing.KernelCenterer().fit_transform(a @ a.T),
    metrics.pairwise.linear_kernel,
    lambda a: metrics.mean_absolute_error(a, a * a, multioutput="raw_values"),
]
for function in functions:
    expected = function(host)
    with sklearn.config_context(array_api_dispatch=True):
        same(function(x), expected)
"""


@pytest.mark.parametrize("script", [SCIPY, SCIPY_WITH_ALIAS, SCIKIT_LEARN], ids=["scipy", "alias", "scikit-learn"])
def test_array_api_modes_compute_with_our_arrays(script):
    # SciPy reads its switch when it is imported, so this needs a new process.
    prelude = """
import cotan, numpy as np
host = np.random.default_rng(0).normal(size=(6, 3)).astype("float32")
x = cotan.numpy.asarray(host)
def same(ours, expected):
    assert isinstance(ours, cotan.Array), type(ours)
    np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-5)
"""
    subprocess.run([sys.executable, "-c", prelude + script], env=os.environ | {"SCIPY_ARRAY_API": "1"}, check=True)
