"""`jit` with the option "symbolic_shapes", which traces and compiles once for every size."""

import difflib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from cotan._core.avals import ShapedArray
from cotan._core.caches import remember
from cotan._core.jaxpr import ClosedJaxpr
from cotan._core.source import with_user_line
from cotan._core.symbolic import SymbolicScope, parse_shape, solve
from cotan._core.trace import Tracer, state
from cotan._transforms import jit_arguments as arguments
from cotan._transforms.jit import MAX_TRACES, PjitFunction, Signature, Staged
from cotan._transforms.symbolic_specs import spec_for_each_leaf
from cotan.lax._sized_call import for_shapes, sized_call_p

_OPTIONS = ("symbolic_shapes", "symbolic_constraints")
# Jitting a function again must find its traces, and so make the same sizes.
_scope = functools.lru_cache(maxsize=64)(SymbolicScope)
_shape = functools.lru_cache(maxsize=1024)(parse_shape)


class SymbolicFunction(PjitFunction):
    """A jitted function that has one trace for all the sizes that its shapes leave open."""

    def __init__(self, shapes: Any, constraints: Sequence[str], *parts: Any) -> None:
        super().__init__(*parts)
        if not isinstance(shapes, (str, tuple, list)):
            raise TypeError(
                f"symbolic_shapes must be a text, or a tuple with an entry for each argument; got {shapes}."
            )
        self._shapes, self._constraints = shapes, constraints if isinstance(constraints, str) else tuple(constraints)
        self._scope = _scope(self._constraints)
        self._sized: dict[Signature, Staged] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        _, args, attributes = super().__reduce__()
        return SymbolicFunction, (self._shapes, self._constraints, *args), attributes

    def _specs(self, signature: Signature) -> list[Any]:
        args, kwargs = signature.tree.unflatten(signature.avals)
        if isinstance(self._shapes, str):
            return [self._shapes] * len(signature.avals)
        named = {arguments.argument_name(self._fun, n): spec for n, spec in enumerate(self._shapes)}
        if any(name.startswith("args[") for name in list(named)[len(args) :]):
            message = f"symbolic_shapes has {len(self._shapes)} entries, but {self._name} got {len(args)} arguments."
            raise ValueError(with_user_line(message))
        positional = (*self._shapes, *[None] * len(args))[: len(args)]
        return spec_for_each_leaf((positional, {name: named.get(name) for name in kwargs}), (args, kwargs))

    def _stage(self, signature: Signature) -> Staged:
        # An outer program is compiled as a whole, for its own sizes.
        if state.trace.staging:
            return super()._stage(signature)
        if (staged := self._sized.get(signature)) is None:
            staged = self._stage_for_sizes(signature)
            if not any(isinstance(x, Tracer) for x in staged.captured):
                remember(self._sized, signature, staged, MAX_TRACES)
        return staged

    def _stage_for_sizes(self, signature: Signature) -> Staged:
        avals, shapes = signature.avals, [aval.shape for aval in signature.avals]
        if not all(type(aval) is ShapedArray and type(aval.size) is int and not aval._sharding for aval in avals):
            return super()._stage(signature)
        symbolic = tuple(
            aval if spec is None else aval.update(shape=_shape(spec, self._scope, aval.shape))
            for aval, spec in zip(avals, self._specs(signature))
        )
        if any(new is not old and not old.size for new, old in zip(symbolic, avals)):  # no variable can be 0
            return super()._stage(signature)
        names = arguments.leaf_names(self._fun, signature.tree)
        solve(symbolic, shapes, names)
        jaxpr, captured, out_tree = super()._stage(signature._replace(avals=symbolic))
        try:
            sized = for_shapes(jaxpr, [x.shape for x in captured] + shapes, self._name)
        except OverflowError:
            return super()._stage(signature)
        return Staged(sized, captured, out_tree)

    def _bind(self, jaxpr: ClosedJaxpr, args: Sequence[Any]) -> list[Any]:
        return jaxpr(*args) if _symbolic_part(jaxpr) is not jaxpr else super()._bind(jaxpr, args)

    def _donated_leaves(self, signature: Signature, jaxpr: ClosedJaxpr) -> tuple[int, ...]:
        if not self._donated:
            return ()
        # Sizes that happen to be equal must not change what is donated, and so what is compiled.
        jaxpr = _symbolic_part(jaxpr)
        avals = jaxpr.in_avals[len(jaxpr.invars) - len(signature.avals) :]
        return super()._donated_leaves(signature._replace(avals=tuple(avals)), jaxpr)

    def clear_cache(self) -> None:
        """Forget this function's traces and compiled code."""
        super().clear_cache()
        self._sized.clear()


def with_options(options: Mapping[str, Any], *parts: Any) -> PjitFunction:
    """The jitted function that `compiler_options` asks for. `parts` are the arguments of a `PjitFunction`."""
    for name in options:
        if name not in _OPTIONS and (meant := difflib.get_close_matches(str(name), _OPTIONS, 1, 0.55)):
            raise ValueError(with_user_line(f"There is no compiler option {name!r}. Did you mean {meant[0]!r}?"))
    shapes, constraints = map(options.get, _OPTIONS)
    if shapes is None and constraints:
        raise ValueError(with_user_line("The compiler option 'symbolic_constraints' needs 'symbolic_shapes' too."))
    return PjitFunction(*parts) if shapes is None else SymbolicFunction(shapes, constraints or (), *parts)


def _symbolic_part(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """The jaxpr that this one does nothing but call at some sizes, or else this one."""
    eqn = jaxpr.eqns[0] if len(jaxpr.eqns) == 1 else None
    is_call = eqn and eqn.primitive is sized_call_p and (eqn.invars, eqn.outvars) == (jaxpr.invars, jaxpr.outvars)
    return eqn.params["jaxpr"] if eqn and is_call else jaxpr
