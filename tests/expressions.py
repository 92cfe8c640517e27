"""Tables of one-line expressions, evaluated on Cotan and on JAX with a fixed set of named arrays."""

import ast

import numpy as np
import pytest
from oracle import check, check_error

_random = np.random.default_rng(0)
ARRAYS = {
    "v": np.float32([3, -1, 4, 1.5, -5]),
    "x": _random.normal(size=(3, 4)).astype(np.float32),
    "t": _random.normal(size=(2, 3, 4)).astype(np.float32),
    "z": (_random.normal(size=(2, 3)) + 1j * _random.normal(size=(2, 3))).astype(np.complex64),
    "n": np.int32([[5, -2, 7], [0, 9, -4]]),
    "i": np.int32([2, 0, -1, 2]),
    "far": np.int32([7, -1, -9, 1]),
    "b": np.array([True, False, True, True, False]),
    "e": np.zeros((0, 3), np.float32),
    "k": np.int32(1),
    "w": 2.5,
}


def table(text):
    """Parametrize a test's `expression` over the lines of `text`."""
    lines = [line.strip() for line in text.strip().splitlines()]
    return pytest.mark.parametrize("expression", lines, ids=[line[:60] for line in lines])


def as_function(expression):
    """The expression as `function(library, *arrays)`, and the arrays that it names."""
    names = sorted({node.id for node in ast.walk(ast.parse(expression)) if isinstance(node, ast.Name)} & set(ARRAYS))

    def function(library, *arrays):
        scope = {"jax": library, "jnp": library.numpy, "lax": library.lax, "np": np}
        return eval(expression, scope | {name: library.numpy.asarray(x) for name, x in zip(names, arrays)})

    return function, [ARRAYS[name] for name in names]


def check_expression(expression, **options):
    function, arrays = as_function(expression)
    check(function, *arrays, **options)


def check_expression_error(expression):
    function, arrays = as_function(expression)
    check_error(function, *arrays)
