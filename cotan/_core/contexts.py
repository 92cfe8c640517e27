"""Context managers that change how a block of user code is traced or run."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from cotan._core import config
from cotan._core.config import Option
from cotan._core.scopes import named_scope
from cotan._core.source import with_user_line
from cotan._core.trace import Trace, eval_trace, set_current_trace, state

__all__ = [
    "no_execution",
    "no_tracing",
    "allow_f16_reductions",
    "checking_leaks",
    "debug_key_reuse",
    "disable_jit",
    "enable_custom_prng",
    "legacy_prng_key",
    "make_user_context",
    "named_call",
    "named_scope",
    "softmax_custom_jvp",
    "thread_guard",
    "transfer_guard",
    "transfer_guard_device_to_device",
    "transfer_guard_device_to_host",
    "transfer_guard_host_to_device",
]

enable_custom_prng = Option("jax_enable_custom_prng", False, "Make `random.PRNGKey` give typed keys.", traced=True)
legacy_prng_key = Option(
    "jax_legacy_prng_key",
    "allow",
    "What to do about a raw uint32 key.",
    traced=True,
    choices=("allow", "warn", "error"),
)
debug_key_reuse = Option("jax_debug_key_reuse", False, "Raise an error when a typed key is used twice.", traced=True)
high_dynamic_range_gumbel = Option(
    "jax_high_dynamic_range_gumbel", False, "Make 'high' the default mode of `random.gumbel`.", traced=True
)
softmax_custom_jvp = Option(
    "jax_softmax_custom_jvp", True, "Differentiate `nn.softmax` from its result alone, not step by step.", traced=True
)
allow_f16_reductions = Option(
    "jax_allow_f16_reductions", True, "If false, `lax.reduce_sum` refuses float16 and bfloat16.", traced=True
)
no_tracing = Option("jax_no_tracing", False, "Raise an error if a jitted function has to be traced.")


class _ThreadGuard(Option):
    """`owner` is the thread that has turned the option on, for itself or for all."""

    owner: int | None = None

    def set(self, value: Any) -> None:
        super().set(value)
        self.owner = threading.get_ident() if value else None

    def _set_for_thread(self, value: Any) -> None:
        super()._set_for_thread(value)
        self.owner = threading.get_ident() if self.value else None


thread_guard = _ThreadGuard(
    "jax_thread_guard", False, "Raise an error if another thread than this one communicates with other processes."
)


def _transfer_guard(direction: str) -> Option:
    return Option(
        f"jax_transfer_guard_{direction}",
        None,
        f"What to do about a copy from {direction.replace('_', ' ')}. CPU devices never make one.",
        choices=(None, "allow", "log", "disallow", "log_explicit", "disallow_explicit"),
    )


transfer_guard_host_to_device = _transfer_guard("host_to_device")
transfer_guard_device_to_device = _transfer_guard("device_to_device")
transfer_guard_device_to_host = _transfer_guard("device_to_host")
_user_context_numbers = itertools.count()


@contextlib.contextmanager
def transfer_guard(new_val: str) -> Iterator[None]:
    """A context that sets the guards on copies between memories in all three directions."""
    with (
        transfer_guard_host_to_device(new_val),
        transfer_guard_device_to_device(new_val),
        transfer_guard_device_to_host(new_val),
    ):
        yield


def disable_jit(disable: bool = True) -> AbstractContextManager[None]:
    """A context in which jitted functions and loops run as plain Python, so that values can be printed."""
    return config.disable_jit(disable)


def checking_leaks() -> AbstractContextManager[None]:
    """A context in which a tracer that outlives its transformation is an error."""
    return config.check_tracer_leaks(True)


class _Refusal(Trace):
    """Stands at the bottom of the stack of traces, in place of the one that computes."""

    def process_primitive(self, primitive: Any, args: Any, params: Any) -> Any:
        raise RuntimeError(with_user_line(f"{params.get('name', primitive)} has to run, but no_execution is set."))


@contextlib.contextmanager
def no_execution(new_val: bool = True) -> Iterator[None]:
    """A context in which functions can be traced and compiled, but computing anything is an error."""
    bottom = state.trace is eval_trace or type(state.trace) is _Refusal
    with set_current_trace((_Refusal() if new_val else eval_trace) if bottom else state.trace):
        yield


class _UserContext(Option):
    def _checked(self, value: Any) -> Any:
        hash(value)  # It becomes part of the key of every cache of traces.
        return value


def make_user_context(default_value: Hashable = None) -> Option:
    """A setting of your own: `with context(x)` sets `context.value`, and `jit` traces again for each new value."""
    return _UserContext(f"user_context_{next(_user_context_numbers)}", default_value, "A user's setting.", traced=True)


def named_call(fun: Callable[..., Any], *, name: str | None = None) -> Callable[..., Any]:
    """`fun`, run in a `named_scope`, by default of its own name."""

    @functools.wraps(fun)
    def call(*args: Any, **kwargs: Any) -> Any:
        with named_scope(fun.__name__ if name is None else name):
            return fun(*args, **kwargs)

    return call
