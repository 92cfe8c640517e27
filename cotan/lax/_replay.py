"""Running a jaxpr under a Python interpreter of one's own, through its calls, loops and branches."""

from collections.abc import Sequence
from typing import Any

from cotan._core.array import typeof
from cotan._core.jaxpr import ClosedJaxpr, JaxprEqn, Literal
from cotan._core.lists import split_list
from cotan._core.staging import trace_closed
from cotan._core.trace import state
from cotan._core.tree import tree_map
from cotan.interpreters import mlir
from cotan.lax._cond import cond_p, switch
from cotan.lax._lanes import any_lane, select_lanes
from cotan.lax._scan import scan, scan_p
from cotan.lax._while import while_loop, while_p


class Interpreter:
    """A subclass says what each equation does. Its values may be pytrees, which `wrap` and `unwrap` convert."""

    def wrap(self, array: Any) -> Any:
        return array

    def unwrap(self, value: Any) -> Any:
        return value

    def apply(self, eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        raise NotImplementedError

    def run(self, jaxpr: ClosedJaxpr, args: Sequence[Any]) -> list[Any]:
        env = dict(zip([*jaxpr.jaxpr.constvars, *jaxpr.invars], [*map(self.wrap, jaxpr.consts), *args], strict=True))

        def read(atom: Any) -> Any:
            return self.wrap(atom.val) if type(atom) is Literal else env[atom]

        outer_source = state.source
        try:
            for eqn in jaxpr.eqns:
                state.source = eqn.source_info or outer_source
                env.update(zip(eqn.outvars, self.apply(eqn, list(map(read, eqn.invars))), strict=True))
        finally:
            state.source = outer_source
        return list(map(read, jaxpr.outvars))

    def bind(self, eqn: JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
        """Repeat an equation as it is, and give its plain outputs."""
        primitive = eqn.primitive
        result = primitive.bind(*map(self.unwrap, inputs), **primitive.get_bind_params(eqn.params))
        return result if primitive.multiple_results else [result]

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
        carry, ys = scan(
            lambda carry, x: split_list(self.run(jaxpr, consts + carry + x), num_carry), carry, xs, **options
        )  # type: ignore[arg-type, return-value]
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
