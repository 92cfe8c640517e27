"""What a newcomer is likely to get wrong is refused, or warned of, at their own line and with a way out."""

import dataclasses
import operator

import jax
import pytest

import cotan
import cotan.numpy as jnp


def test_assigning_to_an_option_is_refused():
    with pytest.raises(AttributeError, match=r"config.update\('jax_enable_x64', True\)"):
        cotan.config.jax_enable_x64 = True
    assert cotan.config.jax_enable_x64 is False


def test_text_for_a_boolean_option_is_read_as_in_the_environment():
    with cotan.enable_x64("False"):
        assert jnp.ones(1).dtype == jnp.float32
    with pytest.raises(ValueError, match="true or false"):
        cotan.config.update("jax_enable_x64", "perhaps")


def test_an_unregistered_class_is_pointed_to_pytrees():
    with pytest.raises(TypeError, match="register_dataclass"):
        cotan.jit(lambda model: model.w)(dataclasses.make_dataclass("Model", ["w"])(1.0))


def test_an_unknown_dialect_is_refused():
    with pytest.raises(ValueError, match="'llvm' and 'stablehlo'"):
        cotan.jit(jnp.sin).lower(1.0).as_text("asm")


@pytest.mark.parametrize("function", [operator.add, operator.matmul, operator.lt])
def test_meeting_an_array_of_jax_names_the_alias(function):
    ours, theirs = jnp.ones(2), jax.numpy.ones(2)
    for operands in (ours, theirs), (theirs, ours):
        with pytest.raises(TypeError, match="cotan.compat"):
            function(*operands)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: jnp.ones(2, "float64"),
        lambda: jnp.arange(2, dtype="int64"),
        lambda: jnp.ones(2).astype("float64"),
        lambda: jnp.ones(2, "complex64").astype("float32"),
        lambda: jnp.zeros(2, int).at[0].set(jnp.float32(1.5)),
        lambda: cotan.numpy_rank_promotion("warn")(jnp.where)(jnp.ones((2, 2), bool), jnp.ones(2), 0),
    ],
)
def test_a_warning_is_at_the_users_line(mistake):
    with pytest.warns(Warning) as caught:
        mistake()
    assert {warning.filename for warning in caught} == {__file__}
