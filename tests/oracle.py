"""Run one function on Cotan and on JAX, and compare what comes back."""

import contextlib
import functools
import importlib

import jax
import numpy as np
import pytest

import cotan

TOLERANCES = {1: 0.13, 2: 2e-2, 4: 2e-5, 8: 1e-11}  # by the bytes in one real number


def lookup(library, path):
    """`lookup(cotan, "scipy.special.erf")`, importing what the path needs."""
    found = library
    for name in path.split("."):
        found = getattr(found, name) if hasattr(found, name) else importlib.import_module(f"{found.__name__}.{name}")
    return found


@contextlib.contextmanager
def x64(enabled=True):
    with jax.enable_x64(enabled), cotan.enable_x64(enabled):
        yield


def assert_close(ours, theirs, tol=None):
    """Equal shapes and dtypes; equal integers; floats within `tol`, relative and absolute."""
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    if not jax.dtypes.issubdtype(theirs.dtype, np.inexact):
        np.testing.assert_array_equal(ours, theirs)
        return
    if tol is None:
        tol = TOLERANCES[theirs.real.dtype.itemsize]
    wide = np.complex128 if theirs.dtype.kind == "c" else np.float64
    np.testing.assert_allclose(ours.astype(wide), theirs.astype(wide), rtol=tol, atol=tol)


def assert_same(ours, theirs, tol=None, weak=True):
    """Compare a pytree of Cotan's results with JAX's."""
    ours, theirs = cotan.tree.leaves(ours), jax.tree.leaves(theirs)
    assert len(ours) == len(theirs)
    for a, b in zip(ours, theirs):
        assert isinstance(a, cotan.Array) == isinstance(b, jax.Array), (type(a), type(b))
        if isinstance(b, jax.Array) and jax.dtypes.issubdtype(b.dtype, jax.dtypes.prng_key):
            a, b = cotan.random.key_data(a), jax.random.key_data(b)
        if weak and isinstance(b, jax.Array):
            assert a.weak_type == b.weak_type
        assert_close(a, b, tol)


def _builtin_class(error):
    return next(cls for cls in type(error).__mro__ if cls.__module__ == "builtins")


def check(function, *args, tol=None, jit=True, weak=True):
    """`function(library, *args)` gives JAX's result on Cotan, eagerly and jitted. The arguments are traced."""
    expected = function(jax, *args)
    assert_same(function(cotan, *args), expected, tol, weak)
    if jit:
        expected = jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jax.numpy.asarray(x), expected)
        assert_same(cotan.jit(functools.partial(function, cotan))(*args), expected, tol, weak)


def check_error(function, *args):
    """`function(library, *args)` fails on JAX, and with the same class of exception on Cotan."""
    try:
        function(jax, *args)
    except Exception as error:
        with pytest.raises(_builtin_class(error)) as ours:
            function(cotan, *args)
        if hasattr(cotan.errors, type(error).__name__):
            assert type(ours.value).__name__ == type(error).__name__
    else:
        pytest.fail("JAX raises nothing")
