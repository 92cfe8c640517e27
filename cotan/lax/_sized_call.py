"""`sized_call`: a call to a jaxpr whose shapes are symbolic, with a value for each of its size variables.

Transformations work on the symbolic jaxpr, so a derivative too is traced and compiled once for all sizes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from cotan._core import dtypes, hooks
from cotan._core.array import typeof
from cotan._core.avals import ShapedArray, same_type
from cotan._core.caches import remember
from cotan._core.config import settings
from cotan._core.jaxpr import ClosedJaxpr, Jaxpr, JaxprEqn, Var
from cotan._core.sizes import fits_int32
from cotan._core.source import with_user_line
from cotan._core.symbolic import Dim, SymbolicDim, SymbolicScope, evaluate, solve
from cotan._core.symbolic.specializing import SIZED_CALL, sized_aval, specialize, symbolic_shapes
from cotan.interpreters import batching
from cotan.lax._call import Jit, jit_p

Sizes = tuple[tuple[str, Dim], ...]
_KEPT_SIZES = 256  # for one jaxpr, of each thing that is made for one set of sizes


def _remembered(jaxpr: ClosedJaxpr, make: Any, sizes: Sizes, *rest: Any) -> ClosedJaxpr:
    known = jaxpr.memo.setdefault((make, settings.key), {})
    if (found := known.get(sizes)) is None:
        found = remember(known, sizes, make(jaxpr, dict(sizes), *rest), _KEPT_SIZES)
    return found


def _bare(name: str, scope: SymbolicScope) -> Dim:
    """A variable, even if a constraint would rewrite it."""
    return SymbolicDim(((1, (name,)),), scope)


class SizedCall(Jit):
    """`sizes` pairs each variable of `scope` that the jaxpr uses with an int, or with a size of the caller's scope."""

    def abstract(self, *avals: Any, jaxpr: ClosedJaxpr, name: str = "", **params: Any) -> list[Any]:
        sizes = dict(params["sizes"])
        variables = ShapedArray(tuple(_bare(variable, params["scope"]) for variable in sizes), dtypes.bool_)
        solve([variables], [tuple(sizes.values())])
        expected = [sized_aval(aval, sizes) for aval in jaxpr.in_avals]
        if len(avals) != len(expected) or not all(map(same_type, avals, expected)):
            raise TypeError(f"{name} takes arguments of types {expected} at these sizes, but got {list(avals)}.")
        return [sized_aval(aval, sizes) for aval in jaxpr.out_avals]

    def evaluate(self, *args: Any, jaxpr: ClosedJaxpr, **params: Any) -> list[Any]:
        if settings.cotan_interpret:
            return self.expand(*args, jaxpr=jaxpr, **params)
        return hooks.execute(at_sizes(jaxpr, **params), args)

    def expand(self, *args: Any, jaxpr: ClosedJaxpr, **params: Any) -> list[Any]:
        return _remembered(jaxpr, specialize, params["sizes"])(*args)

    def as_plain_call(self, *, jaxpr: ClosedJaxpr, name: str, sizes: Sizes, scope: SymbolicScope) -> tuple[Any, Any]:
        """The primitive and the parameters of a call that has no variables of its own."""
        return jit_p, {"jaxpr": _remembered(jaxpr, specialize, sizes), "name": name}

    def batch_axis(self, axis_data: batching.AxisData, args: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
        if type(axis_data.size) is SymbolicDim:  # The callee needs its own name for a size of the caller's.
            name = f"mapped#{len(params['sizes'])}"
            params["sizes"] = (*params["sizes"], (name, axis_data.size))
            axis_data = axis_data._replace(size=_bare(name, params["scope"]))
        return super().batch_axis(axis_data, args, dims, **params)


sized_call_p = SizedCall(SIZED_CALL)


def _one_call(jaxpr: ClosedJaxpr, sizes: Mapping[str, Dim], name: str, scope: SymbolicScope) -> ClosedJaxpr:
    inputs, outputs = ([Var(sized_aval(aval, sizes)) for aval in avals] for avals in (jaxpr.in_avals, jaxpr.out_avals))
    params = {"jaxpr": jaxpr, "name": name, "sizes": tuple(sizes.items()), "scope": scope}
    eqn = JaxprEqn(inputs, outputs, sized_call_p, params, jaxpr.effects)
    return ClosedJaxpr(Jaxpr([], inputs, outputs, [eqn], debug_info=jaxpr.jaxpr.debug_info), [])


def at_sizes(jaxpr: ClosedJaxpr, *, sizes: Sizes, name: str, scope: SymbolicScope) -> ClosedJaxpr:
    """A jaxpr of one `sized_call`, for sizes that `solve` gave. It costs little, since its code is shared."""
    return _remembered(jaxpr, _one_call, sizes, name, scope)


def for_shapes(
    jaxpr: ClosedJaxpr, shapes: Sequence[Sequence[Dim]], name: str, names: Sequence[str] | None = None
) -> ClosedJaxpr:
    """The jaxpr, which may be symbolic, as one that takes arguments of these shapes. A mismatch is a ValueError."""
    sizes = solve(jaxpr.in_avals, shapes, names)
    if not sizes:
        return jaxpr
    dims = dict.fromkeys(dim for shape in symbolic_shapes(jaxpr) for dim in shape if type(dim) is SymbolicDim)
    for dim in dims:
        if not fits_int32(size := evaluate(dim, sizes)):
            raise OverflowError(with_user_line(f"A symbolic size must be below 2**31, but '{dim}' would be {size}."))
    return at_sizes(jaxpr, sizes=tuple(sizes.items()), name=name, scope=next(iter(dims)).scope)


def call_for_shapes(
    jaxpr: ClosedJaxpr, args: Sequence[Any], name: str, names: Sequence[str] | None = None
) -> list[Any]:
    """The outputs of a jaxpr that may be symbolic, under whatever transformations are running."""
    sized = for_shapes(jaxpr, [typeof(x).shape for x in args], name, names)
    return jit_p.bind(*args, jaxpr=jaxpr, name=name) if sized is jaxpr else sized(*args)
