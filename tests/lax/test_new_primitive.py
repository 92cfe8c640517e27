"""A primitive is one class, and the rules that it leaves out come from its expansion."""

import numpy as np
import pytest
from primitive_checks import check_batching, check_derivatives

import cotan
from cotan import lax
from cotan.lax._builtin import Builtin


class Roll(Builtin):
    linear = True

    def expand(self, x):
        return lax.concatenate([x[-2:], x[:-2]], 0)


class Halves(Builtin):
    linear = multiple_results = True

    def expand(self, x, y):
        return [(x + y) / 2, (x - y) / 2]


class Cube(Builtin):
    def expand(self, x):
        return x * x * x


class Frozen(Cube):
    differentiable = False


halves_p = Halves("halves")
x = np.arange(5, dtype=np.float32)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (Roll("roll").bind, np.roll(x, 2)),
        (Cube("cube").bind, x**3),
        (lambda x: halves_p.bind(x, 3 * x)[1], -x),
    ],
    ids=["linear", "nonlinear", "one_of_two_results"],
)
def test_an_expansion_is_enough(function, expected):
    np.testing.assert_array_equal(function(x), expected)
    np.testing.assert_array_equal(cotan.jit(function)(x), expected)
    check_derivatives(function, x)
    check_batching(function, x)


def test_a_primitive_can_have_no_derivative():
    frozen = Frozen("frozen").bind
    np.testing.assert_array_equal(cotan.grad(lambda x: (x * frozen(x)).sum())(x), x**3)
