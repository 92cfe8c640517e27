"""Values inside a `shard_map` that was called eagerly.

Its function is traced, so that it runs compiled. Only if Python prints a value or branches on one is the program so
far computed as well.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan import lax
from cotan._core import config
from cotan._core.array import ArrayImpl, typeof
from cotan._core.jaxpr import Jaxpr, Literal, eval_jaxpr
from cotan._core.sharding import PartitionSpec
from cotan._core.staging import trace_closed
from cotan._core.trace import eval_trace, set_current_trace
from cotan._core.typing import Params
from cotan._parallel.manual import block_type, shard_map_p


class Peeker:
    """Computes a trace's variables, each of them once. Those that depend on an effect stay unknown."""

    def __init__(self, args: Sequence[Any], specs: Sequence[PartitionSpec], params: Params) -> None:
        self._args, self._params = list(zip(args, specs)), params
        self._stacked = PartitionSpec(params["manual_axes"])
        self._given: dict[Any, tuple[Any, PartitionSpec]] = {}  # inputs and constants
        self._stacks: dict[Any, Any] = {}  # with a leading axis for the devices
        self._done = 0
        self.used = False

    def _catch_up(self, trace: Any) -> None:
        self.used = True
        self._given.update(zip(trace.invars, self._args))
        for var, x in zip(trace.constvars, trace.consts):
            if isinstance(x, ArrayImpl):
                self._given[var] = x, PartitionSpec()
        made = dict.fromkeys(var for var in self._given if var not in self._stacks)
        eqns, read = [], made.copy()
        for eqn in trace.eqns[self._done :]:
            needed = [atom for atom in eqn.invars if type(atom) is not Literal and atom not in made]
            if not eqn.effects and all(var in self._stacks for var in needed):
                eqns.append(eqn)
                read.update(dict.fromkeys(needed))
                made.update(dict.fromkeys(eqn.outvars))
        self._done = len(trace.eqns)
        if made:
            self._stacks.update(zip(made, self._run(Jaxpr([], list(read), list(made), eqns))))

    def _run(self, jaxpr: Jaxpr) -> list[Any]:
        def body(*blocks: Any) -> list[Any]:
            args = [x if var in self._given else lax.squeeze(x, (0,)) for var, x in zip(jaxpr.invars, blocks)]
            return [lax.expand_dims(x, (0,)) for x in eval_jaxpr(jaxpr, [], *args)]

        args, specs = [], []
        for var in jaxpr.invars:
            x, spec = self._given.get(var) or (self._stacks[var], self._stacked)
            args.append(x)
            specs.append(spec)
        with set_current_trace(eval_trace), config.interpret(True):
            avals = [block_type(typeof(x), self._params["mesh"], spec, False) for x, spec in zip(args, specs)]
            layout = {"in_specs": tuple(specs), "out_specs": (self._stacked,) * len(jaxpr.outvars)}
            return shard_map_p.bind(*args, jaxpr=trace_closed(body, avals), **layout, **self._params)

    def _blocks(self, x: Any) -> np.ndarray | None:
        self._catch_up(x._trace)
        stack = self._stacks.get(x._var)
        return None if stack is None or x.aval.kind == "x" or not stack.is_fully_addressable else stack._numpy()

    def value(self, x: Any) -> Any:
        """The value of a tracer if its type says that all devices share it, and otherwise None."""
        if x.aval.vma or not self._params["check_vma"] or (blocks := self._blocks(x)) is None:
            return None
        return ArrayImpl(x.aval.update(sharding=None), np.array(blocks[0]))

    def text(self, x: Any) -> str:
        """Each device's block of a tracer."""
        if (blocks := self._blocks(x)) is None:
            return repr(x)
        names, sizes = self._params["manual_axes"], self._params["mesh"].shape
        places = [dict(zip(names, place)) for place in np.ndindex(*[sizes[name] for name in names])]
        return "\n".join(f"On the device at {place}:\n{block}" for place, block in zip(places, blocks))
