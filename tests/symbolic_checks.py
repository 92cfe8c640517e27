"""Running the expressions of `symbolic_cases` with symbolic sizes and with fixed ones."""

import contextlib
import importlib
import logging

import numpy as np

import cotan

SPECS = ("b, n", "b, 4", "b", "b", "b, 3, 3")


def function_of(case, jax=cotan):
    modules = {"jnp": "numpy", "lax": "lax", "nn": "nn", "random": "random", "special": "scipy.special"}
    names = {name: importlib.import_module(f"{jax.__name__}.{module}") for name, module in modules.items()}
    importlib.import_module(f"{jax.__name__}.flatten_util")

    def function(x, y, v, i, m):
        given = {"x": x, "y": y, "v": v, "i": i, "m": m, "b": x.shape[0], "n": x.shape[1]}
        return eval(case, names | given | {"jax": jax, "np": np, "key": jax.random.key(0)})

    return function


def arguments(b, n):
    rng = np.random.default_rng(b * n)
    x, y, v, m = (rng.standard_normal(shape, np.float32) for shape in ((b, n), (b, 4), (b,), (b, 3, 3)))
    return x, y, v, rng.integers(-b, b + 2, b, np.int32), m @ m.transpose(0, 2, 1) / 4 + np.eye(3, dtype=np.float32)


def gradient_of(function, jax=cotan):
    def loss(*args):
        leaves = [jax.numpy.asarray(x) for x in jax.tree.leaves(function(*args))]
        return sum((jax.numpy.sin(x.real).sum() for x in leaves if x.dtype.kind in "fc"), 0.0)

    return jax.grad(loss, (0, 1, 2, 4))


def assert_close(found, expected):
    assert cotan.tree.structure(found) == cotan.tree.structure(expected)
    for a, b in zip(cotan.tree.leaves(found), cotan.tree.leaves(expected)):
        b = cotan.numpy.asarray(b)
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(
            a,
            b,
            rtol=2e-3,
            atol=2e-4 * max(1, np.abs(np.nan_to_num(np.asarray(b) * 1.0, posinf=0, neginf=0)).max(initial=0)),
        )


@contextlib.contextmanager
def compilations():
    """The messages that `log_compiles` gives meanwhile."""
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("cotan").addHandler(handler)
    try:
        with cotan.log_compiles():
            yield messages
    finally:
        logging.getLogger("cotan").removeHandler(handler)
