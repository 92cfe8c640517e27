"""Behaviour of JAX's that its documentation does not promise but that libraries rely on."""

import inspect
import traceback
import types

import jax
import numpy as np
import pytest
from oracle import check

import cotan
from cotan.experimental import checkify

BOTH = pytest.mark.parametrize("library", [jax, cotan], ids=["jax", "cotan"])


def test_cond_takes_an_operand_for_each_branch():
    for x in (1.0, -1.0):
        check(lambda j, x: j.lax.cond(x > 0, (x, 2.0), lambda pair: pair[0] * pair[1], x, j.numpy.sin), np.float32(x))


@BOTH
def test_anything_with_a_shape_and_a_dtype_stands_for_an_array(library):
    for x in (library.core.ShapedArray((2, 3), np.int32), types.SimpleNamespace(shape=(2, 3), dtype=np.dtype("int32"))):
        assert library.eval_shape(lambda x: x.T, x) == library.ShapeDtypeStruct((3, 2), np.int32)


@BOTH
def test_eval_shape_can_close_over_a_description(library):
    struct = library.ShapeDtypeStruct((2,), np.float32)
    assert library.eval_shape(lambda: struct) == struct


def test_a_description_that_is_closed_over_cannot_be_run():
    struct = cotan.ShapeDtypeStruct((2,), np.float32)
    with pytest.raises(TypeError, match="holds no data"):
        cotan.jit(lambda: struct)()


def test_device_get_passes_tracers_through():
    check(lambda j, x: j.jit(j.device_get)(x), np.ones(2, np.float32))


@BOTH
def test_reshape_keeps_numpy_data_concrete(library):
    def checked():
        return np.all(library.numpy.reshape(np.arange(4) < 9, (2, -1)).all(-1))

    assert library.jit(checked)()


@BOTH
@pytest.mark.parametrize("make", ["array(0)", "asarray(1.0)", "zeros(())", "float32(2)", "ones_like(1.0)"])
def test_a_scalar_made_under_jit_is_captured_like_a_computed_one(library, make):
    def outer():
        x = eval(f"library.numpy.{make}", {"library": library})
        assert len(library.make_jaxpr(lambda y: y + x)(1.0).consts) == 1
        return x

    assert not library.make_jaxpr(outer)().eqns


@BOTH
def test_python_numbers_among_residuals_stay_python_numbers(library):
    f = library.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, (True, x, 3)), lambda saved, g: (saved[1] * saved[2] * g if saved[0] else g,))
    assert library.grad(library.jit(lambda x: f(2 * x)))(1.0) == 12


@BOTH
def test_auxiliary_data_is_rebuilt_outside_the_derivative(library):
    @library.tree_util.register_pytree_node_class
    class Box:
        def __init__(self, value):
            self.value, self.made_under = value, core.get_opaque_trace_state()

        def tree_flatten(self):
            return (self.value,), None

        @classmethod
        def tree_unflatten(cls, _, children):
            return cls(*children)

    core = __import__(f"{library.__name__}.extend.core").extend.core
    _, box = library.grad(lambda x: (x, Box(x)), has_aux=True)(1.0)
    assert box.made_under == core.get_opaque_trace_state()


@BOTH
def test_a_backward_rule_runs_when_a_later_rule_gives_it_no_cotangent(library):
    report = library.custom_vjp(lambda x: x)
    report.defvjp(lambda x: (x, x), lambda x, g: (g + 10 * x,))
    ignore = library.custom_vjp(lambda x: x)
    ignore.defvjp(lambda x: (x, None), lambda _, g: (None,))
    for wrap in (lambda f: f, library.jit):
        assert library.grad(wrap(lambda x: ignore(2 * report(x))))(3.0) == 30


def test_checkify_formats_its_arguments_as_arrays():
    def failing(key):
        checkify.check(False, "{} {}", {"x": cotan.numpy.float32(1)}, key)

    message = checkify.checkify(failing)(cotan.random.key(0))[0].get()
    assert "{'x': Array(1., dtype=float32)}" in message and "key<fry>" in message


@pytest.mark.parametrize("mode", ["tracebackhide", "remove_frames"])
def test_traceback_modes_keep_the_hidden_frames_within_reach(mode):
    with cotan._core.config.traceback_filtering(mode), pytest.raises(ZeroDivisionError) as caught:
        cotan.grad(lambda x: 1 / 0)(1.0)
    whole = caught.value if mode == "tracebackhide" else caught.value.__cause__
    hidden = [frame for frame, _ in traceback.walk_tb(whole.__traceback__) if frame.f_code.co_name == "jvp_flat"]
    assert hidden and ("__tracebackhide__" in hidden[0].f_locals) == (mode == "tracebackhide")


def test_a_jitted_function_has_a_signature_of_its_own():
    assert list(inspect.signature(cotan.jit(lambda x, y=1: x), follow_wrapped=False).parameters) == ["x", "y"]


def test_a_tangent_that_cannot_be_transposed_is_blamed_on_its_line():
    f = cotan.custom_jvp(lambda x: x)
    f.defjvp(lambda primals, tangents: (primals[0], cotan.numpy.sin(tangents[0])))
    with pytest.raises(NotImplementedError, match=r"At .*test_what_libraries_need.*<lambda>"):
        cotan.grad(f)(1.0)


def test_an_operand_that_every_branch_returns_stays_unbatched():
    def program(j, flags, shared):
        def one(flag, c):
            return j.lax.cond(flag, lambda x, c: (x + c, c, x), lambda x, c: (x, c, c), 2.0 * flag + c, c)

        return j.vmap(one, in_axes=(0, None), out_axes=(0, None, 0))(flags, j.numpy.asarray(shared))

    check(program, np.array([True, False]), np.float32(3))
