"""Run one program on PJRT's CPU client and in the reference interpreter, and compare what comes back."""

import numpy as np

import cotan
from cotan._core import config

TOLERANCES = {1: 0, 2: 1e-2, 4: 3e-5, 8: 1e-10}  # by the bytes in one real number


def as_numpy(x):
    is_key = cotan.dtypes.issubdtype(x.dtype, cotan.dtypes.prng_key)
    return np.asarray(cotan.random.key_data(x) if is_key else x)


def assert_same(found, expected, tol=None, label=""):
    found, expected = as_numpy(found), as_numpy(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), label
    if not cotan.dtypes.issubdtype(expected.dtype, np.inexact):
        assert found.tobytes() == expected.tobytes(), f"{label}\n{found}\n{expected}"
        return
    tol = TOLERANCES[expected.real.itemsize] if tol is None else tol
    wide = complex if expected.dtype.kind == "c" else float
    np.testing.assert_allclose(found.astype(wide), expected.astype(wide), rtol=tol, atol=tol, err_msg=label)


def check(function, *args, tol=None):
    """A function that gives a dictionary has a failure named by its key."""
    device = cotan.devices("xla_cpu")[0]
    with config.interpret(True):
        expected = cotan.jit(function)(*args)
    with cotan.default_device(device):
        found = cotan.jit(function)(*args)
    failures = []
    for (path, ours), theirs in zip(cotan.tree.leaves_with_path(found), cotan.tree.leaves(expected), strict=True):
        assert ours.device == device
        try:
            assert_same(ours, theirs, tol, cotan.tree_util.keystr(path))
        except AssertionError as error:
            failures.append(str(error))
    assert not failures, "\n".join(failures)
