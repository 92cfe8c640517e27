"""Where the lower layers are given what they need from the higher ones. See `_core/hooks.py`."""

from typing import Any

from cotan import lax
from cotan._core import config, hooks


def _interpret(jaxpr: Any, args: Any) -> list[Any]:
    with config.interpret(True):
        return jaxpr(*args)


hooks.execute = _interpret
hooks.accelerate = lambda *args: None
hooks.zeros = lambda aval: lax._creation.zeros(aval)
hooks.add = lambda x, y: lax._arithmetic.add_any_p.bind(x, y)
hooks.broadcast_in_dim = lambda *args: lax.broadcast_in_dim(*args)
hooks.transpose = lambda *args: lax.transpose(*args)
hooks.reduce_sum = lambda *args: lax.reduce_sum(*args)
hooks.iota = lambda *args: lax.broadcasted_iota(*args)
