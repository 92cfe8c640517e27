"""An interpreter that can go into calls, loops and branches, and builds them again around what it does there."""

from collections.abc import Sequence
from typing import Any

from cotan._core.array import typeof
from cotan._core.jaxpr import ClosedJaxpr, JaxprEqn
from cotan._core.lists import split_list
from cotan._core.staging import trace_closed
from cotan._core.tree import tree_map
from cotan.interpreters import mlir
from cotan.lax._cond import cond_p, switch
from cotan.lax._interpreter import Interpreter
from cotan.lax._lanes import any_lane, select_lanes
from cotan.lax._scan import scan, scan_p
from cotan.lax._while import while_loop, while_p


class DeepInterpreter(Interpreter):
    def enter(self, eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        """Repeat an equation that holds jaxprs, interpreting those too."""
        primitive, params = eqn.primitive, eqn.params
        if primitive is scan_p:
            return self._scan(inputs, **params)
        if primitive is while_p:
            return self._while(inputs, **params)
        if primitive is cond_p:
            branches = [lambda args, branch=branch: self.run(branch, args) for branch in params["branches"]]
            return switch(self.unwrap(inputs[0]), branches, inputs[1:])

        def expansion(*args: Any) -> Sequence[Any]:
            result = mlir.lowerings[primitive](*args, **params)
            return result if primitive.multiple_results else [result]

        return self.run(trace_closed(expansion, [atom.aval for atom in eqn.invars]), inputs)

    def _scan(
        self, inputs: list[Any], jaxpr: ClosedJaxpr, num_consts: int, num_carry: int, **options: Any
    ) -> list[Any]:
        consts, carry, xs = split_list(inputs, num_consts, num_carry)

        def step(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
            results = self.run(jaxpr, consts + carry + x)
            return results[:num_carry], results[num_carry:]

        carry, ys = scan(step, carry, xs, **options)
        return carry + ys

    def _while(
        self, inputs: list[Any], cond_jaxpr: ClosedJaxpr, body_jaxpr: ClosedJaxpr, cond_nconsts: int, body_nconsts: int
    ) -> list[Any]:
        cond_consts, body_consts, carry = split_list(inputs, cond_nconsts, body_nconsts)

        # The condition runs in the body, where an interpreter is free to write to references.
        def tested(carry: list[Any]) -> tuple[Any, list[Any]]:
            return self.unwrap(self.run(cond_jaxpr, cond_consts + carry)[0]), carry

        def step(loop: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
            active, carry = loop
            lane_axes = typeof(active).ndim

            def keep_finished(new: Any, old: Any) -> Any:
                return select_lanes(active, new, old) if 0 < lane_axes <= typeof(new).ndim else new

            return tested(tree_map(keep_finished, self.run(body_jaxpr, body_consts + carry), carry))

        return while_loop(lambda loop: any_lane(loop[0]), step, tested(carry))[1]
