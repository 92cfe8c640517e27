"""The walk over a jaxpr: calls are inlined, and primitives that have no rule here are expanded."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cotan._compiler import elements, sizes
from cotan._compiler import index as ix
from cotan._compiler.graph import Graph, Layout, Node, Update
from cotan._compiler.schedule import Machine
from cotan._core.array import ArrayImpl, to_array
from cotan._core.avals import ShapedArray, same_type
from cotan._core.errors import leaked_tracer
from cotan._core.jaxpr import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params
from cotan._core.source import with_user_line
from cotan._core.staging import trace_closed
from cotan._core.trace import Tracer, state
from cotan._core.typing import Shape
from cotan.interpreters import mlir
from cotan.interpreters import partial_eval as pe
from cotan.lax._builtin import Builtin

MOST_EQUATIONS = 2_000_000
# An array in the graph: one node, or the real and imaginary parts of a complex one.
Parts = tuple[Node, ...]
# By primitive name: (walker, eqn, *parts) -> parts or a list of them, or None to have the primitive expanded.
Rules = dict[str, Callable[..., Any]]
RULES: Rules = {}


def rule(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def is_complex(aval: Any) -> bool:
    return aval.storage.kind == "c"


def shape_of(aval: Any) -> Shape:
    return aval.shape if type(aval.size) is int and aval.size else sizes.of(aval.shape)


def is_empty(aval: Any) -> bool:
    return 0 in aval.shape or not aval.storage.itemsize


def expansion(function: Callable[..., Any], eqn: JaxprEqn, avals: Sequence[Any]) -> ClosedJaxpr:
    """Trace what stands for an equation."""
    expand = functools.partial(function, **eqn.params)
    previous, state.source = state.source, eqn.source_info
    try:
        return trace_closed(expand if eqn.primitive.multiple_results else lambda *args: [expand(*args)], avals)
    finally:
        state.source = previous


class Walker:
    """A back end's own `rules` are tried before the others."""

    def __init__(self, machine: Any = None, rules: Rules | None = None) -> None:
        self.graph, self.machine, self.rules = Graph(), machine, rules or {}
        self.jaxpr: Any = None  # the one being walked
        self._constants: dict[int, tuple[np.ndarray, Parts]] = {}
        self._expansions: dict[Any, ClosedJaxpr] = {}

    def walk(self, closed: ClosedJaxpr, args: Sequence[Parts]) -> list[Parts]:
        jaxpr, outer, caller = closed.jaxpr, self.jaxpr, self.graph.origin
        env = dict(zip(jaxpr.constvars, map(self.constant, closed.consts), strict=True))
        env.update(zip(jaxpr.invars, args, strict=True))
        self.jaxpr = jaxpr
        for eqn in jaxpr.eqns:
            self.graph.origin = eqn, jaxpr, caller
            inputs = [self.constant(x.val) if type(x) is Literal else env[x] for x in eqn.invars]
            env.update(zip(eqn.outvars, self._equation(eqn, inputs), strict=True))
        self.jaxpr, self.graph.origin = outer, caller
        return [self.constant(x.val) if type(x) is Literal else env[x] for x in jaxpr.outvars]

    def _equation(self, eqn: JaxprEqn, inputs: list[Parts]) -> Sequence[Parts]:
        if not eqn.effects and all(is_empty(var.aval) for var in eqn.outvars):
            return [self.zeros(var.aval) for var in eqn.outvars]
        primitive = eqn.primitive
        if isinstance(primitive, Builtin):
            usual = RULES.get(primitive.name) or (RULES["elementwise"] if primitive.elementwise else None)
            for known in self.rules.get(primitive.name), usual:
                if known is not None and (result := known(self, eqn, *inputs)) is not None:
                    return result if primitive.multiple_results else [result]
        return self.walk(self._expanded(eqn), inputs)

    def _expanded(self, eqn: JaxprEqn) -> ClosedJaxpr:
        primitive, avals = eqn.primitive, [x.aval for x in eqn.invars]
        function = mlir.lowerings.get(primitive)
        if any(x.aval.kind == "c" for x in (*eqn.invars, *eqn.outvars)):
            function = getattr(primitive, "expand_complex", None) or function
        if function is None:
            place = f"\nAt {eqn.source_info}." if eqn.source_info else ""
            raise NotImplementedError(
                f"MLIR translation rule for primitive '{primitive}' not found for platform cpu and types {avals}. "
                f"Add one with mlir.register_lowering(primitive, mlir.lower_fun(function)).{place}"
            )
        try:
            key: Any = (primitive, *avals, *eqn.params.items(), eqn.source_info if eqn.effects else None)
            found = self._expansions.get(key)
        except TypeError:
            key = found = None
        if found is None:
            found = expansion(function, eqn, avals)
            wanted = [var.aval for var in eqn.outvars]
            if len(wanted) != len(found.outvars) or not all(map(same_type, wanted, found.out_avals)):
                raise TypeError(f"The lowering of '{primitive}' gives {found.out_avals}, but its shape rule {wanted}.")
            self._expansions[key] = found
        return found

    def zeros(self, aval: Any) -> Parts:
        return (self.graph.bits(0, elements.held_as(aval.storage), shape_of(aval)),) * (1 + is_complex(aval))

    def constant(self, x: Any) -> Parts:
        if isinstance(x, Tracer):
            raise leaked_tracer(x)
        array = x if type(x) is ArrayImpl else to_array(x)
        aval, value = array.aval, array._numpy()
        if is_empty(aval):
            return self.zeros(aval)
        if aval.size == 1:
            dtype, raw = elements.held_as(aval.storage), value.tobytes()
            pieces = (raw[: len(raw) // 2], raw[len(raw) // 2 :]) if is_complex(aval) else (raw,)
            return tuple(self.graph.bits(int.from_bytes(piece, "little"), dtype, aval.shape) for piece in pieces)
        if id(value) not in self._constants:
            node = self.stored("data", aval, value)
            node.block = self.graph.main
            self._constants[id(value)] = value, self.unpacked(node, aval)
        return self._constants[id(value)][1]

    def stored(self, op: str, aval: Any, attr: Any, args: Sequence[Node] = ()) -> Node:
        """A node for memory that is laid out as NumPy would lay out this type."""
        shape = (*shape_of(aval), 2) if is_complex(aval) else shape_of(aval)
        return self.graph.fresh(op, args, shape, elements.held_as(aval.storage), attr)

    def unpacked(self, node: Node, aval: Any) -> Parts:
        """The parts of an array that is laid out as in NumPy."""
        if is_empty(aval):
            return self.zeros(aval)
        if not is_complex(aval):
            return (node,)
        return tuple(self.graph.view(node, shape_of(aval), Layout(ix.row_major(node.shape)[:-1], n)) for n in range(2))

    def packed(self, parts: Parts) -> Node:
        """The inverse of `unpacked`."""
        if len(parts) == 1:
            return parts[0]
        node = self.graph.fresh("empty", (), (*parts[0].shape, 2), parts[0].dtype)
        for n, part in enumerate(parts):
            node = self.graph.update(node, part, Update(Layout(ix.row_major(node.shape)[:-1], n), piece=True))
        return node


def _declare_variables(graph: Graph, closed: ClosedJaxpr) -> None:
    dims = [dim for aval in closed.in_avals for dim in aval.shape if type(dim) is not int]
    if not dims:
        return
    from cotan._core.symbolic.specializing import symbolic_shapes

    # Expansions count the elements of a symbolic shape in 32 bits.
    graph.conditions.update({(sizes.of(math.prod(shape)), 2**31 - 1): None for shape in symbolic_shapes(closed)})
    graph.variables = sorted({name for dim in dims for name in dim.variables})
    # Sizes are simplified by their constraints, so the code depends on them.
    for constraint in dims[0].scope.constraints:
        left, right = sizes.of((constraint.left, constraint.right))
        graph.conditions.update(dict.fromkeys([(right, left), (left, right)][: 1 + (constraint.relation == "==")]))


def _inlined_length(jaxpr: Jaxpr) -> int:
    """How many equations there are once every call is written out."""
    if _inlined_length not in jaxpr.memo:
        inner = [_inlined_length(called) for eqn in jaxpr.eqns if eqn.params for called in jaxprs_in_params(eqn.params)]
        jaxpr.memo[_inlined_length] = len(jaxpr.eqns) + sum(inner)
    return jaxpr.memo[_inlined_length]


def translate(closed: ClosedJaxpr, machine: Machine, rules: Rules | None = None) -> Graph:
    """The graph of a program. Its inputs are the main block's parameters."""
    walker = Walker(machine, rules)
    graph = walker.graph
    avals: list[ShapedArray] = closed.in_avals
    _declare_variables(graph, closed)
    graph.main.params = [walker.stored("input", aval, position) for position, aval in enumerate(avals)]
    live = pe.dce_closed_jaxpr(closed, [True] * len(closed.outvars), True)[0]
    if (length := _inlined_length(live.jaxpr)) > MOST_EQUATIONS:
        raise ValueError(
            with_user_line(
                f"With its calls written out, this program has {length:,} operations, and at most {MOST_EQUATIONS:,} "
                "can be compiled. Write long Python loops as lax.scan or lax.fori_loop."
            )
        )
    outputs = walker.walk(live, [walker.unpacked(node, aval) for node, aval in zip(graph.main.params, avals)])
    nothing = graph.bits(0, "u8", (0,))
    graph.leave([nothing if is_empty(x) else walker.packed(parts) for parts, x in zip(outputs, closed.out_avals)])
    return graph
