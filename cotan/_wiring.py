"""Where the lower layers are given what they need from the higher ones. See `_core/hooks.py`."""

import importlib
from typing import Any

from cotan import lax
from cotan._core import hooks
from cotan.lax import _arithmetic, _creation, _ragged


def _load_when_called(name: str, module: str) -> None:
    def load(*args: Any) -> Any:
        function = getattr(importlib.import_module(module), name)
        setattr(hooks, name, function)
        return function(*args)

    setattr(hooks, name, load)


hooks.zeros = _creation.zeros
hooks.add = _arithmetic.add_any_p.bind
hooks.add_primitive = _arithmetic.add_any_p
hooks.broadcast_in_dim = lax.broadcast_in_dim
hooks.transpose = lax.transpose
hooks.reduce_sum = lax.reduce_sum
hooks.iota = lax.broadcasted_iota
hooks.reshape = lax.reshape
hooks.fill_beyond = _ragged.fill_beyond
hooks.dim_as_value = _creation.dim_as_value

_load_when_called("execute", "cotan._backends.dispatch")
_load_when_called("accelerate", "cotan._backends.eager")
_load_when_called("start_platform", "cotan._backends.platforms")
_load_when_called("run_on_device", "cotan._backends.routing")
_load_when_called("check_values", "cotan._transforms.nan_checks")
_load_when_called("instrument", "cotan._transforms.nan_checks")
for _name in ("place_types", "placed_params", "placed_like", "conform"):
    _load_when_called(_name, "cotan._parallel.types")
for _name in ("run_on_mesh", "execute_on_mesh", "put_on_mesh"):
    _load_when_called(_name, "cotan._parallel.dispatch")
