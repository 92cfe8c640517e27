"""Context managers that change how a block of user code is traced or run."""

from contextlib import AbstractContextManager

from cotan._core import config
from cotan._core.config import Option

enable_custom_prng = Option("jax_enable_custom_prng", False, "Make `random.PRNGKey` give typed keys.", traced=True)
legacy_prng_key = Option(
    "jax_legacy_prng_key",
    "allow",
    "What to do about a raw uint32 key.",
    traced=True,
    choices=("allow", "warn", "error"),
)
high_dynamic_range_gumbel = Option(
    "jax_high_dynamic_range_gumbel", False, "Make 'high' the default mode of `random.gumbel`.", traced=True
)


def disable_jit(disable: bool = True) -> AbstractContextManager[None]:
    """A context in which jitted functions and loops run as plain Python, so that values can be printed."""
    return config.disable_jit(disable)


def checking_leaks() -> AbstractContextManager[None]:
    """A context in which a tracer that outlives its transformation is an error."""
    return config.check_tracer_leaks(True)
