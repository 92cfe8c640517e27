"""Programs of whole numbers whose operations work along symbolic axes."""

import random

import numpy as np
import random_programs
from random_programs import small

import cotan
import cotan.numpy as jnp
from cotan import lax
from cotan._core import symbolic


def size_name(size):
    """Most sizes are symbolic, and equal ones have one variable."""
    return "_" if size in (1, 3, 8) else f"2*n{size // 2}" if size % 6 == 0 else f"n{size}"


class _NamedSizes(dict):
    def __missing__(self, name):
        return int(name.removeprefix("n"))


def actual(size):
    """The value of a size, which the names of its variables give. When a transcript is being made, it is a stand-in."""
    return symbolic.evaluate(getattr(size, "recorded", size), _NamedSizes())


def general(rng, x, values):
    # A scatter's result may be small though its updates, a slice for each index, are too many to hold.
    lengths = [n for y in values for n in y.shape if actual(n) * actual(x.size) <= 2**27]
    return random_programs.symbolic_step(rng, x, values, [5, *lengths])


def windows(rng, x, values):
    axes = rng.sample(range(x.ndim), min(x.ndim, 2))
    each = lambda *choices: [rng.choice(choices) if n in axes else choices[0] for n in range(x.ndim)]
    start, combine = rng.choice([(0, lax.add), (-np.inf, lax.max), (np.inf, lax.min)])
    padding = rng.choice(["SAME", each((0, 0), (1, 1), (2, 0))])
    sizes = each(1, 2, 3) if padding == "SAME" else [1 + sum(pair) for pair in padding]
    return small(lax.reduce_window(x, np.float32(start), combine, sizes, each(1, 2, 2, 3), padding))


def convolved(rng, x, values):
    shape = rng.choice([1, 2, 9]), 1, rng.randint(1, 4)
    kernel = (jnp.arange(np.prod(shape), dtype="float32") % 3 - 1).reshape(shape)
    return small(lax.conv(x.reshape(-1, 1, x.shape[-1]), kernel, (rng.randint(1, 2),), "SAME"))


def few_elements(rng, x, values):
    """An array of a small fixed size, placed or read at an offset that depends on a size."""
    axis, count = rng.randrange(x.ndim), rng.choice([1, 2, 3, 5, 16])
    size = x.shape[axis]
    few = rng.choice([jnp.arange(count, dtype="float32"), np.arange(count, dtype="float32") % 3, jnp.resize(x, count)])
    choices = [
        lambda: lax.pad(few, np.float32(1), [(size, 0, rng.randint(0, 1))])[-size:],
        lambda: lax.pad(few, np.float32(1), [(0, size, 0)])[::-1][:size],
        lambda: jnp.concatenate([jnp.ones(size, "float32"), few])[count:],
        lambda: jnp.tile(few, size)[:size],
        lambda: lax.dynamic_index_in_dim(few, size % count),
    ]
    return small(jnp.moveaxis(x, axis, -1) + rng.choice(choices)())


STEPS = {f"symbolic {f.__name__}": f for f in (general, windows, convolved, few_elements)}
NAMES = ["symbolic general"] * 6 + ["symbolic windows", *STEPS, *["symbolic gradient"] * 3]


def program(case, inputs):
    values, gradients = list(inputs), []
    fits = lambda y: actual(y.size) <= 4 * case.limit
    for name, seed in case.steps:
        rng = random.Random(seed)
        x = rng.choice(values[-2:])
        if name in STEPS:
            values += filter(fits, [STEPS[name](rng, x, values)])
        else:
            step = rng.choice([general, windows, *STEPS.values()])
            y, pull_back = cotan.vjp(lambda x: step(rng, x, values), x)
            gradients += pull_back(y) if fits(y) else []  # a tie of `max` makes fractions, so nothing follows
    return {"equal": [values[-2:], values[-1] + values[-1].size % 5], "norm": gradients}
