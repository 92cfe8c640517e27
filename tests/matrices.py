"""Seeded matrices for the tests of linear algebra."""

import numpy as np
import pytest


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def normal(*shape, dtype=np.float32, seed=0):
    rng = np.random.default_rng([seed, *shape])
    values = rng.normal(size=shape)
    return (values + 1j * rng.normal(size=shape) if np.dtype(dtype).kind == "c" else values).astype(dtype)


def adjoint(a):
    return a.swapaxes(-1, -2).conj()


def well_conditioned(*shape, dtype=np.float32):
    """Matrices whose singular values are evenly spaced from 1 to 3."""
    u, s, vh = np.linalg.svd(normal(*shape, dtype=dtype), full_matrices=False)
    return ((u * np.linspace(1, 3, s.shape[-1])) @ vh).astype(dtype)


def positive(*shape, dtype=np.float32):
    a = well_conditioned(*shape, dtype=dtype)
    return a @ adjoint(a)
