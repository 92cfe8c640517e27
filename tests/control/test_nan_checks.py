"""`debug_nans` and `debug_infs` name the operation and the line, and let masked values pass."""

import numpy as np
import pytest
from oracle import assert_close

import cotan
import cotan.numpy as jnp
from cotan import lax

X = np.float32([1, 0, 4])
staged = pytest.mark.parametrize("stage", [lambda f: f, cotan.jit], ids=["eager", "jit"])


def culprit(x):
    return lax.sqrt(x - 2)


def masked(x):
    return jnp.where(x > 2, jnp.sqrt(x - 2), 0)


@cotan.custom_jvp
def custom(x):
    return culprit(x)


custom.defjvps(lambda t, y, x: t)
PLACES = {
    "plain": lambda x: culprit(x) * 2 + 1,
    "after a masked one": lambda x: cotan.jit(masked)(x) + culprit(x),
    "carry": lambda x: lax.fori_loop(0, 4, lambda i, c: culprit(jnp.exp(jnp.log(c))), x + 8),
    "stacked": lambda x: lax.map(culprit, x).sum(),
    "while": lambda x: lax.while_loop(lambda c: c.sum() > 0, culprit, x + 8),
    "batched while": cotan.vmap(lambda x: lax.while_loop(lambda c: c > 0, culprit, x + 8)),
    "cond": lambda x: lax.cond(x[0] > 0, culprit, lambda x: x, x),
    "custom": custom,
    "checkpoint": cotan.checkpoint(culprit),
}


@staged
@pytest.mark.parametrize("f", PLACES.values(), ids=PLACES)
def test_the_first_operation_and_its_line_are_named(stage, f):
    where = rf"\(nan\) encountered in sqrt\nAt .*test_nan_checks.py:{culprit.__code__.co_firstlineno + 1} "
    assert np.isnan(stage(f)(jnp.asarray(X))).any()
    with cotan.debug_nans(), pytest.raises(FloatingPointError, match=where):
        stage(f)(jnp.asarray(X))


@staged
def test_in_a_backward_pass(stage):
    def loss(x):
        root = lax.sqrt(x)
        return (root * 0).sum()

    with cotan.debug_nans(), pytest.raises(FloatingPointError, match=rf"checks.py:{loss.__code__.co_firstlineno + 1} "):
        stage(cotan.grad(loss))(X)


@staged
def test_infinities(stage):
    f = stage(lambda x: jnp.log(x) * 2)
    with cotan.debug_nans():
        assert f(X)[1] == -np.inf
    with cotan.debug_infs(), pytest.raises(FloatingPointError, match=r"\(inf\) encountered in log"):
        f(X)


@staged
@pytest.mark.parametrize(
    "f",
    [
        cotan.jit(masked),
        jnp.sinc,
        lambda x: jnp.nanstd(jnp.where(x > 0, x, np.nan)) + jnp.isinf(jnp.where(x > 0, x, np.nan)),
        cotan.grad(lambda x: (jnp.sinc(x) + cotan.nn.softmax(x, where=x > 0) ** 2).sum()),
        lambda x: jnp.nanmean(x * 0 + jnp.nan_to_num(np.float32([np.nan, 1, 1]))),
        lambda x: cotan.scipy.special.xlogy(x, x),
        cotan.vmap(lambda x: lax.cond(x > 2, culprit, lambda x: x, x)),
        cotan.vmap(lambda x: lax.while_loop(lambda c: c > 2, culprit, x * x)),
    ],
)
def test_no_false_alarm(stage, f):
    expected = stage(f)(X)
    with cotan.debug_nans(), cotan.debug_infs():
        assert_close(stage(f)(X), expected)


def test_each_caller_of_a_library_function_is_blamed_for_its_own_call():
    with cotan.debug_nans():
        jnp.std(X, ddof=0, where=X > 0)
        with pytest.raises(FloatingPointError) as caught:
            jnp.std(X, ddof=0, where=X > 9)
    assert f"checks.py:{caught.tb.tb_lineno} " in str(caught.value)


def test_an_overflowing_conversion():
    with cotan.debug_infs(), pytest.raises(FloatingPointError, match="convert_element_type"):
        jnp.asarray(X * 1e6).astype(np.float16)
