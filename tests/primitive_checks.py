"""Checks that hold for every primitive: derivatives against differences, and batching against a loop."""

import itertools

import numpy as np
from oracle import assert_close, x64

import cotan
from cotan.test_util import check_grads


def sample(shape, dtype=np.float32, seed=0):
    rng = np.random.default_rng(seed)
    values = rng.standard_normal(shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.standard_normal(shape)
    if np.dtype(dtype).kind in "iu":
        values = rng.integers(0 if np.dtype(dtype).kind == "u" else -9, 9, shape)
    return np.asarray(values > 0 if dtype is bool else values).astype(dtype)


def check_derivatives(function, *args, order=2):
    with x64():
        wide = [np.asarray(x, np.result_type(x, np.float64)) for x in args]
        check_grads(function, wide, order, eps=1e-6, atol=1e-5, rtol=1e-5)


def check_batching(function, *args):
    """`vmap` equals a loop, with each argument unbatched, batched first or batched last."""
    rng = np.random.default_rng(1)
    examples = [[rng.permutation(x.ravel()).reshape(x.shape) + np.asarray(i, x.dtype) for i in range(3)] for x in args]
    for axes in itertools.product((None, 0, -1), repeat=len(args)):
        if all(axis is None for axis in axes):
            continue
        batched = [x if axis is None else np.stack(xs, axis) for x, xs, axis in zip(args, examples, axes)]
        loop = [
            function(*[x if axis is None else xs[i] for x, xs, axis in zip(args, examples, axes)]) for i in range(3)
        ]
        mapped = cotan.tree.leaves(cotan.vmap(function, axes)(*batched))
        for got, parts in zip(mapped, zip(*map(cotan.tree.leaves, loop)), strict=True):
            assert_close(got, np.stack(parts))
