"""Random nestings of transformations over random programs, against loops, finite differences and JAX.

Every program and every transformed program maps three numbers to three numbers, so they nest in any order.
"""

import itertools
import random

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import x64

import cotan

MATRIX = np.array([[0.5, -0.3, 0.2], [0.1, 0.4, -0.6], [-0.2, 0.7, 0.3]])
WEIGHTS = np.array([0.7, -0.4, 0.5])
SHIFTS = np.array([[0.1, 0.0, -0.2], [0.3, -0.1, 0.2]])
STEP = 1e-3

OPERATIONS = [
    lambda xp, a, b: xp.sin(a) * b,
    lambda xp, a, b: xp.tanh(MATRIX @ a) + b,
    lambda xp, a, b: a / (2 + b * b),
    lambda xp, a, b: a[::-1] - b[0],
    lambda xp, a, b: xp.cumsum(a) * xp.mean(b),
    lambda xp, a, b: xp.concatenate([a[1:], b[:1]]),
    lambda xp, a, b: xp.outer(a, b).sum(0) / 2,
    lambda xp, a, b: a[np.array([2, 0, 0])] * xp.cos(b),
    lambda xp, a, b: xp.exp(a - b) / xp.exp(a - b).sum(),
    lambda xp, a, b: xp.where(WEIGHTS > 0, a**3, xp.log1p(b * b)),
    lambda xp, a, b: a * xp.prod(xp.cos(b)),
]


def random_program(rng):
    steps = [(rng.choice(OPERATIONS), rng.randrange(n + 1), rng.randrange(n + 1)) for n in range(rng.randint(2, 4))]

    def program(xp, x):
        values = [x]
        for operation, first, second in steps:
            values.append(operation(xp, values[first], values[second]))
        return values[-1] + values[-2] / 2

    return program


def slope(f, x, direction):
    return (f(x + STEP * direction) - f(x - STEP * direction)) / (2 * STEP)


def scanned(lib, f, x):
    carry, outputs = lib.lax.scan(lambda c, shift: (f(c + shift) / 2, c * x), x, SHIFTS)
    return carry + outputs[1]


def looped(f, x):
    middle = f(x + SHIFTS[0]) / 2
    return f(middle + SHIFTS[1]) / 2 + middle * x


# Each transformation, and what it means in plain NumPy.
TRANSFORMATIONS = {
    "jit": (lambda lib, f, x: lib.jit(f)(x), lambda f, x: f(x)),
    "checkpoint": (lambda lib, f, x: lib.checkpoint(f)(x), lambda f, x: f(x)),
    "vmap": (
        lambda lib, f, x: lib.vmap(lambda y: f(y) * x, 1, 1)((x * SHIFTS * 5).T).sum(1),
        lambda f, x: sum(f(x * shift * 5) * x for shift in SHIFTS),
    ),
    "jvp": (lambda lib, f, x: lib.jvp(f, (x,), (x * WEIGHTS,))[1], lambda f, x: slope(f, x, x * WEIGHTS)),
    "grad": (
        lambda lib, f, x: lib.grad(lambda y: f(y) @ (x * WEIGHTS))(x),
        lambda f, x: np.array([slope(f, x, axis) @ (x * WEIGHTS) for axis in np.eye(3)]),
    ),
    "scan": (scanned, looped),
    "cond": (
        lambda lib, f, x: lib.lax.cond(x[0] > x[2], f, lambda y: f(-y) * x, x),
        lambda f, x: f(x) if x[0] > x[2] else f(-x) * x,
    ),
}
NESTINGS = [names for depth in (1, 2, 3) for names in itertools.product(TRANSFORMATIONS, repeat=depth)]


def nested(lib, program, names):
    if not names:
        return lambda x: program(np if lib is None else lib.numpy, x)
    transformation, meaning = TRANSFORMATIONS[names[0]]
    inner = nested(lib, program, names[1:])
    return lambda x: meaning(inner, x) if lib is None else transformation(lib, inner, x)


def run(names, seed, against_jax):
    rng = random.Random(f"{names} {seed}")
    program, x = random_program(rng), np.array([rng.uniform(-1, 1) for _ in range(3)])
    with x64():
        ours = nested(cotan, program, names)(cotan.numpy.asarray(x))
        assert_allclose(ours, nested(None, program, names)(x), rtol=1e-3, atol=1e-4)
        if against_jax:
            assert_allclose(ours, jax.jit(nested(jax, program, names))(x), rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("names", random.Random(0).sample(NESTINGS, 100), ids="-".join)
def test_some_nestings(names):
    run(names, 0, against_jax=NESTINGS.index(names) % 8 == 0)


@pytest.mark.slow
@pytest.mark.parametrize("names", NESTINGS, ids="-".join)
def test_every_nesting(names):
    run(names, 1, against_jax=True)
