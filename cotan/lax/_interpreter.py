"""Running a jaxpr under a Python interpreter of one's own."""

from collections.abc import Sequence
from typing import Any

from cotan._core.jaxpr import ClosedJaxpr, JaxprEqn, Literal
from cotan._core.trace import state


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
