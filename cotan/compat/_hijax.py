"""The bases of JAX's mutable user-defined types. Flax subclasses them on import; Cotan cannot trace such values."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from cotan._core import avals
from cotan._core.array import aval_handlers
from cotan._core.primitive import Primitive
from cotan._core.source import with_user_line
from cotan.interpreters.ad import Zero, instantiate_zeros, is_undefined_primal
from cotan.interpreters.mlir import lowerable_effects as control_flow_allowed_effects

__all__ = [
    "AbstractValue", "AvalMutableQDD", "AvalQDD", "HiPrimitive", "MutableHiType", "Zero", "aval_method",
    "aval_property", "control_flow_allowed_effects", "instantiate_zeros", "is_undefined_primal", "register_hitype",
]  # fmt: skip

AbstractValue = avals.AbstractValue


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        with_user_line("Cotan has no hijax types. Keep the state in a pytree or a Ref; in Flax, leave hijax=False.")
    )


cur_qdd = _refuse


class HiPrimitive(Primitive):
    bind = _refuse


class MutableHiType(avals.AbstractValue):
    pass


class AvalQDD(NamedTuple):
    aval: Any
    qdd: Any


class AvalMutableQDD(NamedTuple):
    aval: Any
    mutable_qdd: Any


class aval_method(NamedTuple):
    fun: Callable[..., Any]


class aval_property(NamedTuple):
    fget: Callable[..., Any]


def register_hitype(val_cls: type, typeof_fn: Callable[[Any], Any]) -> None:
    """Make tracing a value of this class an error that says why."""
    aval_handlers[val_cls] = _refuse
