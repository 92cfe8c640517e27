"""Random nestings of loops and branches agree with the same programs written as Python control flow."""

import random

import numpy as np
import pytest
from oracle import assert_close

import cotan
import cotan.numpy as jnp
from cotan import lax

STEPS = [
    lambda a, b, w: (jnp.sin(a * w) + b, b),
    lambda a, b, w: (b, a),
    lambda a, b, w: (a, jnp.tanh(a + b[::-1])),
    lambda a, b, w: (jnp.ones(2), a * jnp.cos(b)),
    lambda a, b, w: (a.at[(b[0] > 0).astype(int)].set(w[1]), b * jnp.exp(-w * w)),
    lambda a, b, w: (w, jnp.where(a > 0, b, a[(w[0] > 0).astype(int)])),
]


def draw(rng, depth):
    """A function from two vectors and a parameter to two vectors."""
    if depth == 0:
        return rng.choice(STEPS)
    f, g, length, reverse = draw(rng, depth - 1), draw(rng, depth - 1), rng.choice([0, 2, 3]), rng.random() < 0.5

    def scanned(a, b, w):
        def step(carry, x):
            a, b = f(*carry, x * w)
            return (a, b), (a * b, x)

        (a, b), (ys, xs) = lax.scan(step, (a, b), jnp.arange(1, length + 1)[:, None] * b / 3, reverse=reverse)
        return g(a + jnp.sin(ys * xs).sum(0), b, w)

    def repeated(a, b, w):
        steps = (a[0] > 0).astype(int) + 2 * (w[1] > 0)
        return lax.fori_loop(0, steps, lambda i, state: f(*g(*state, w), w + i), (a, b))

    def through_ref(a, b, w):
        kept = cotan.new_ref(b)

        def step(i, a):
            a, kept[...] = f(a, kept[...], w)
            return a

        return lax.fori_loop(0, 2, step, a), kept[...]

    return rng.choice(
        [
            scanned,
            repeated,
            through_ref,
            lambda a, b, w: lax.cond((w if reverse else b)[0] > 0, lambda a: f(a, b, w), lambda a: g(b, a, w), a),
            lambda a, b, w: cotan.checkpoint(f)(*cotan.jit(g)(a, b, w), w),
        ]
    )


@pytest.mark.parametrize("seed", [*range(8), *[pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 100)]])
def test_values_gradients_and_batches(seed):
    rng = random.Random(seed)
    program, axes = draw(rng, 2 + seed % 2), rng.choice([(0, 0, 0), (0, None, None), (None, None, 0), (None, 0, 0)])
    loss = lambda *args: jnp.vdot(jnp.concatenate(program(*map(jnp.asarray, args))), jnp.arange(1, 5))
    draws = np.random.default_rng(seed).normal(size=(3, 3, 2))
    args = [x[0] if axis is None else x for x, axis in zip(draws, axes)]
    examples = [[x if axis is None else x[i] for x, axis in zip(args, axes)] for i in range(3)]
    with cotan.enable_x64():
        with cotan.disable_jit():
            values, slopes = cotan.tree.map(
                lambda *xs: np.stack(xs), *[cotan.value_and_grad(loss, (0, 1, 2))(*example) for example in examples]
            )
        found = cotan.jit(cotan.vmap(cotan.value_and_grad(loss, (0, 1, 2)), axes))(*args)
        cotan.tree.map(assert_close, found, (values, slopes))
        summed = cotan.jit(cotan.grad(lambda *args: cotan.vmap(loss, axes)(*args).sum(), (0, 1, 2)))(*args)
        for ours, theirs, axis in zip(summed, slopes, axes):
            assert_close(ours, theirs.sum(0) if axis is None else theirs)
