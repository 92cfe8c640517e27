"""What people do in their first hour: print inside a transformation, differentiate at Python numbers, slip up."""

import enum
import math

import jax
import numpy as np
import pytest

import cotan
import cotan.numpy as jnp
from cotan.errors import ConcretizationTypeError


def shown(transform, x, show=str):
    texts = []
    transform(lambda x: texts.append(show(x)) or x)(x)
    return texts[0]


@pytest.mark.parametrize(
    ("transform", "x", "text"),
    [
        (cotan.grad, 1.5, "JVPTracer<~float32[]>(primal=1.5)"),
        (cotan.vmap, np.arange(3), "BatchTracer<int32[]>(val=[0 1 2], batch_dim=0)"),
        (
            lambda f: cotan.vmap(cotan.grad(f)),
            np.ones(2),
            "JVPTracer<float32[]>(primal=BatchTracer<float32[]>(val=[1. 1.], batch_dim=0))",
        ),
        (lambda f: cotan.jit(cotan.vmap(cotan.grad(f))), np.ones(2), "JVPTracer<float32[]>"),
    ],
)
def test_a_tracer_shows_the_numbers_that_it_has(transform, x, text):
    assert shown(transform, x) == shown(transform, x, repr) == shown(transform, x, "{}".format) == text


def test_a_format_needs_a_value():
    assert shown(cotan.grad, 1.5, "{:.2f}".format) == "1.50"
    for transform in (cotan.jit, cotan.vmap):
        with pytest.raises(ConcretizationTypeError, match=r'debug.print\("{:.2f}", x\)'):
            shown(transform, np.ones(2), "{:.2f}".format)


def test_math_under_grad_points_to_cotan_numpy():
    with pytest.raises(ConcretizationTypeError, match=r"(?s)`math`.*cotan.numpy.*has_aux"):
        cotan.grad(math.sin)(1.0)


@pytest.mark.parametrize("name", ["jacfwd", "jacrev", "hessian"])
def test_jacobians_at_python_numbers_are_as_weak_as_in_jax(name):
    def blocks(library):
        jacobian = getattr(library, name)(lambda a, b: (a * b, a * a, b * b), (0, 1))
        return [(x.item(), x.dtype, x.weak_type) for x in library.tree.leaves(jacobian(3.0, np.float32(2)))]

    assert blocks(cotan) == blocks(jax)


@pytest.mark.parametrize("primal", [1.0, np.float32(1)])
@pytest.mark.parametrize("tangent", [1.0, np.float32(1)])
def test_a_tangent_promotes_as_its_value_does(primal, tangent):
    def dtypes(library):
        def function(a):
            return a + np.float32(2), a * 2, library.jit(lambda b: np.float32(2) - b)(a)

        tangents = *library.jvp(function, (primal,), (tangent,))[1], library.linearize(function, 1.0)[1](1.0)[0]
        return [(t * library.numpy.ones((), "bfloat16")).dtype for t in tangents]

    assert dtypes(cotan) == dtypes(jax)


def test_derivatives_that_jax_loses():
    assert cotan.grad(lambda x: jnp.ldexp(x, 3))(0.0) == 8
    assert cotan.grad(lambda x: jnp.unique(x) @ jnp.arange(3.0))(jnp.array([5.0, 1.0, 3.0])).tolist() == [2, 0, 1]


def test_a_compiled_function_may_have_an_argument_called_self():
    assert cotan.jit(lambda self: self + 1).lower(self=1).compile()(self=2) == 3


@pytest.mark.parametrize(("name", "args"), [("uniform", ((3,), -1.0, 1.0)), ("normal", (2, 3))])
def test_a_number_in_the_place_of_a_samplers_dtype(name, args):
    with pytest.raises(TypeError, match=r"(?s)as its dtype.*one tuple.*test_first_steps.py"):
        getattr(cotan.random, name)(cotan.random.key(0), *args)


class Cell(enum.IntEnum):
    WALL = 3


class Rate(float):
    pass


@pytest.mark.parametrize(("number", "dtype"), [(Cell.WALL, "int8"), (Rate(1.5), "float16")])
@pytest.mark.parametrize(
    "program",
    [
        lambda library, x, number: x + number,
        lambda library, x, number: library.numpy.where(x > 0, number, x),
        lambda library, x, number: library.numpy.asarray(number),
        lambda library, x, number: library.numpy.full(2, number),
        lambda library, x, number: library.jit(library.numpy.maximum)(x, number),
        lambda library, x, number: library.lax.fori_loop(0, 2, lambda i, x: x * number, x),
    ],
)
def test_a_subclass_of_a_python_number_is_weakly_typed(program, number, dtype):
    ours, theirs = (program(library, library.numpy.arange(2, dtype=dtype), number) for library in (cotan, jax))
    assert (ours.tolist(), ours.dtype, ours.weak_type) == (theirs.tolist(), theirs.dtype, theirs.weak_type)
