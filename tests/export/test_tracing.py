"""One symbolic trace and one compilation of each expression, against eager runs at fixed sizes and against JAX."""

import jax
import pytest
from symbolic_cases import CASES, PER_SIZE
from symbolic_checks import SPECS, arguments, assert_close, compilations, function_of, gradient_of

import cotan

SIZES = [(1, 1), (2, 3), (7, 2), (37, 19)]


def sampled(every):
    return [case if n % every == 0 else pytest.param(case, marks=pytest.mark.slow) for n, case in enumerate(CASES)]


def check_at_all_sizes(function):
    jitted = cotan.jit(function, compiler_options={"symbolic_shapes": SPECS})
    for size in SIZES:
        args = arguments(*size)
        assert_close(jitted(*args), function(*map(cotan.numpy.asarray, args)))
    assert jitted._cache_size() == 1


@pytest.mark.parametrize("case", sampled(4))
def test_values(case):
    check_at_all_sizes(function_of(case))


@pytest.mark.parametrize("case", sampled(13))
def test_gradients(case):
    gradient = gradient_of(function_of(case))
    try:
        cotan.make_jaxpr(gradient)(*arguments(5, 6))
    except (NotImplementedError, ValueError):
        pytest.skip("it has no derivative at a fixed size either")
    check_at_all_sizes(gradient)


@pytest.mark.parametrize("case", sampled(9))
def test_one_compilation(case):
    jitted = cotan.jit(function_of(case), compiler_options={"symbolic_shapes": SPECS})
    with compilations() as messages:
        jitted(*arguments(9, 11))
        first = len(messages)
        jitted(*arguments(12, 10))
    assert first and (len(messages) == first or any(part in case for part in PER_SIZE)), messages


@pytest.mark.parametrize("case", sampled(9))
def test_shapes_are_jaxs(case):
    try:
        expected = jax.eval_shape(function_of(case, jax), *jax.export.symbolic_args_specs(arguments(2, 2), SPECS))
    except Exception:
        pytest.skip("JAX cannot trace it with symbolic sizes")
    specs = cotan.export.symbolic_args_specs(arguments(2, 2), SPECS)
    found = cotan.eval_shape(function_of(case), *specs)
    for ours, theirs in zip(cotan.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        parsed = cotan.export.symbolic_shape(str(theirs.shape), scope=specs[0].shape[0].scope)
        assert ours.dtype == theirs.dtype
        for b, n in SIZES:
            values = [
                [cotan._core.symbolic.evaluate(d, {"b": b, "n": n}) for d in shape] for shape in (ours.shape, parsed)
            ]
            assert values[0] == values[1]
