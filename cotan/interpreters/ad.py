"""Forward-mode differentiation and transposition. Reverse mode is these two with partial evaluation between."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from cotan._core import dtypes, errors, hooks
from cotan._core.array import to_array, typeof
from cotan._core.config import settings
from cotan._core.jaxpr import ClosedJaxpr, Jaxpr, Literal, eval_jaxpr, memoised
from cotan._core.leaks import check_leaks
from cotan._core.lists import merge, negated, one_each, select
from cotan._core.primitive import Primitive
from cotan._core.source import with_user_line
from cotan._core.staging import trace_closed
from cotan._core.trace import Trace, Tracer, TraceTag, concrete_value, labelled_contents, state
from cotan._core.tree import PyTreeDef, register_pytree_node, tree_flatten
from cotan._core.typing import Params
from cotan.interpreters import partial_eval as pe

__all__ = [
    "JVPTrace",
    "JVPTracer",
    "UndefinedPrimal",
    "Zero",
    "add_jaxvals",
    "add_jaxvals_p",
    "add_tangents",
    "defbilinear",
    "defjvp",
    "defjvp2",
    "deflinear",
    "deflinear2",
    "get_primitive_transpose",
    "instantiate_zeros",
    "is_undefined_primal",
    "jvp",
    "linearize",
    "primitive_jvps",
    "primitive_transposes",
    "zeros_like_aval",
]

add_jaxvals_p: Primitive  # it belongs to `lax`, so `__getattr__` fetches it

# (primals, tangents, **params) -> (out, tangent). Tangents may be `Zero`, but not all of them.
primitive_jvps: dict[Primitive, Callable[..., Any]] = {}
# (cotangent, *args, **params) -> a cotangent, `Zero` or None for each argument.
primitive_transposes: dict[Primitive, Callable[..., Any]] = {}
# The primitives whose transpose is a user's code, which need not take zero to zero: it can report statistics.
user_transposes: set[Primitive] = set()


class Zero:
    """A tangent or cotangent that is known to be zero, so that no work is spent on it."""

    __slots__ = ("aval",)

    def __init__(self, aval: Any) -> None:
        self.aval = aval

    @staticmethod
    def from_primal_value(val: Any) -> "Zero":
        return Zero(typeof(val).to_tangent_aval())

    def __repr__(self) -> str:
        return f"Zero({self.aval!r})"


class UndefinedPrimal:
    """In a transpose rule, an argument that the operation is linear in."""

    __slots__ = ("aval",)

    def __init__(self, aval: Any) -> None:
        self.aval = aval

    def __repr__(self) -> str:
        return f"UndefinedPrimal({self.aval!r})"


register_pytree_node(Zero, lambda zero: ((), zero.aval), lambda aval, _: Zero(aval))
register_pytree_node(UndefinedPrimal, lambda x: ((), x.aval), lambda aval, _: UndefinedPrimal(aval))


def is_undefined_primal(x: Any) -> bool:
    """Whether a transpose rule has to give a cotangent for this argument."""
    return type(x) is UndefinedPrimal


def zeros_like_aval(aval: Any) -> Any:
    """An array of zeros of this type."""
    zeros = hooks.zeros(aval)
    # Under shard_map, the type decides whether a later derivative with respect to them is summed over the devices.
    return hooks.conform(zeros, aval, False) if aval.vma else zeros


def instantiate_zeros(tangent: Any) -> Any:
    """An array in place of a `Zero`."""
    return zeros_like_aval(tangent.aval) if type(tangent) is Zero else tangent


def nonzero_flags(tangents: Iterable[Any]) -> list[bool]:
    return [type(t) is not Zero for t in tangents]


def with_zeros(primals: Sequence[Any], nonzeros: Sequence[bool], tangents: Iterable[Any]) -> list[Any]:
    """A tangent for each primal: the next of `tangents` where its flag is set, and otherwise a `Zero`."""
    given = iter(tangents)
    return [next(given) if flag else Zero.from_primal_value(x) for x, flag in zip(primals, nonzeros, strict=True)]


def materialise(tangent: Any) -> Any:
    """A tangent as users get it: an array, or a NumPy array of dtype float0 for an integer's."""
    if type(tangent) is not Zero:
        return to_array(tangent)
    aval = tangent.aval
    return np.zeros(aval.shape, dtypes.float0) if aval.kind == "0" and type(aval.size) is int else zeros_like_aval(aval)


def add_tangents(x: Any, y: Any) -> Any:
    """The sum of two tangents, either of which may be `Zero`."""
    return y if type(x) is Zero else x if type(y) is Zero else hooks.add(x, y)


def sum_tangents(terms: Iterable[Any]) -> Any:
    return functools.reduce(add_tangents, terms)


class JVPTracer(Tracer):
    """A value with a tangent that is not `Zero`."""

    __slots__ = ("primal", "tangent")

    def __init__(self, trace: "JVPTrace", primal: Any, tangent: Any) -> None:
        self._trace, self.primal, self.tangent, self.aval = trace, primal, tangent, typeof(primal)

    def to_concrete_value(self) -> Any:
        return concrete_value(self.primal)

    def _contents(self) -> str:
        return labelled_contents("primal", self.primal)

    def _origin(self) -> str:
        return self.primal._origin() if isinstance(self.primal, Tracer) else ""


class JVPTrace(Trace):
    """Carries a tangent beside each value."""

    def __init__(self, parent_trace: Trace, tag: TraceTag) -> None:
        self.parent_trace, self.tag, self.staging = parent_trace, tag, parent_trace.staging

    def owns(self, x: Any) -> bool:
        return type(x) is JVPTracer and x._trace.tag is self.tag

    def to_primal_tangent_pair(self, x: Any) -> tuple[Any, Any]:
        if type(x) is JVPTracer and x._trace.tag is self.tag:
            return x.primal, x.tangent
        return x, Zero(typeof(x).to_tangent_aval())

    def wrap(self, primal: Any, tangent: Any) -> Any:
        """A tracer, or the bare value if its tangent holds nothing."""
        if type(tangent) is Zero or typeof(tangent).kind == "0":
            return primal
        return JVPTracer(self, primal, tangent)

    def process_primitive(self, primitive: Primitive, args: Sequence[Any], params: Params) -> Any:
        tag, previous = self.tag, state.trace
        state.trace = self.parent_trace
        try:
            for x in args:
                if type(x) is JVPTracer and x._trace.tag is tag:
                    break
            else:
                return primitive.bind(*args, **params)
            rule = primitive_jvps.get(primitive)
            if rule is None:
                raise NotImplementedError(
                    f"Differentiation rule for '{primitive}' not implemented. Add one to ad.primitive_jvps, "
                    "or wrap the operation in custom_jvp."
                )
            primals, tangents = zip(*map(self.to_primal_tangent_pair, args))
            out, tangent = rule(primals, tangents, **params)
        finally:
            state.trace = previous
        if primitive.multiple_results:
            return [self.wrap(x, t) for x, t in zip(out, tangent, strict=True)]
        return self.wrap(out, tangent)


def jvp_flat(
    function: Callable[..., Sequence[Any]], primals: Sequence[Any], tangents: Sequence[Any], tag: TraceTag | None = None
) -> tuple[list[Any], list[Any]]:
    """A flat function's outputs and their tangents, with `Zero` allowed on both sides. `tag` re-enters a trace."""
    parent = state.trace
    trace = JVPTrace(parent, tag or TraceTag())
    state.trace = trace
    try:
        outputs = function(*[trace.wrap(x, t) for x, t in zip(primals, tangents, strict=True)])
    finally:
        state.trace = parent
        if tag is None:
            trace.tag.ended = True
    pairs = [trace.to_primal_tangent_pair(x) for x in outputs]
    if hooks.meshes_exist:
        pairs = [(x, t if type(t) is Zero else hooks.conform(t, typeof(x), False)) for x, t in pairs]
    for x, _ in pairs:
        if isinstance(x, Tracer) and x._trace.main.ended:
            raise errors.leaked_tracer(x)
    if settings.jax_check_tracer_leaks and tag is None:
        del outputs
        check_leaks(trace)
    return [x for x, _ in pairs], [t for _, t in pairs]


class OnLeaves:
    """A function of pytrees as one of flat lists. After a call it has the output's structure and the auxiliary data."""

    __slots__ = ("function", "in_tree", "has_aux", "out_tree", "_aux")

    def __init__(self, function: Callable[..., Any], in_tree: PyTreeDef, has_aux: bool) -> None:
        self.function, self.in_tree, self.has_aux = function, in_tree, has_aux

    def __call__(self, *leaves: Any) -> list[Any]:
        result = self.function(*self.in_tree.unflatten(leaves))
        if self.has_aux:
            if not isinstance(result, (tuple, list)) or len(result) != 2:
                raise TypeError(
                    with_user_line(
                        "expected function with aux output to return a two-element tuple, "
                        f"but got type {type(result)} with value {result!r:.200}"
                    )
                )
            result, aux = result
            trace, (leaves, tree) = state.trace, tree_flatten(aux)
            assert isinstance(trace, JVPTrace)
            self._aux = tree, [x.primal if trace.owns(x) else x for x in leaves]
        outputs, self.out_tree = tree_flatten(result)
        return [to_array(x) for x in outputs]

    @property
    def aux(self) -> Any:
        """Rebuilt outside the trace, since some containers remember the trace that they were made under."""
        tree, leaves = self._aux
        return tree.unflatten(leaves)


@memoised
def jvp_jaxpr(
    jaxpr: ClosedJaxpr, nonzeros: Sequence[bool], instantiate: bool | Sequence[bool]
) -> tuple[ClosedJaxpr, list[bool]]:
    """A jaxpr from (primals, nonzero tangents) to the same for the outputs, and which output tangents it gives."""
    avals = jaxpr.in_avals
    tangent_avals = [aval.to_tangent_aval() for aval in avals]
    forced = one_each(instantiate, len(jaxpr.outvars))
    nonzeros_out: list[bool] = []

    def with_tangents(*args: Any) -> list[Any]:
        given = iter(args[len(avals) :])
        tangents = [next(given) if flag else Zero(aval) for flag, aval in zip(nonzeros, tangent_avals)]
        outputs, tangents = jvp_flat(jaxpr, args[: len(avals)], tangents)
        tangents = [instantiate_zeros(t) if force else t for t, force in zip(tangents, forced, strict=True)]
        nonzeros_out.extend(type(t) is not Zero for t in tangents)
        return [*outputs, *select(nonzeros_out, tangents)]

    return trace_closed(with_tangents, avals + select(nonzeros, tangent_avals)), nonzeros_out


def linearize_flat(
    function: Callable[..., Sequence[Any]], primals: Sequence[Any]
) -> tuple[list[Any], list[bool], Jaxpr, list[Any]]:
    """A flat function's outputs, which of them have a tangent, and the linear jaxpr (with constants) giving those."""
    found: list[Any] = []

    def tangent_map(*tangents: Any) -> list[Any]:
        outputs, tangents_out = jvp_flat(function, primals, tangents)
        nonzeros = nonzero_flags(tangents_out)
        found.extend((len(outputs), nonzeros))
        return [*outputs, *select(nonzeros, tangents_out)]

    def is_tangent(count: int) -> list[bool]:
        return [position >= found[0] for position in range(count)]

    inputs = [pe.PartialVal.unknown(typeof(x).to_tangent_aval()) for x in primals]
    jaxpr, results, consts = pe.trace_partially(tangent_map, inputs, is_tangent)
    count, nonzeros = found
    if not all(result.is_known() for result in results[:count]):
        raise ValueError(
            "Linearization failed to produce known values for all output primals. "
            "Check that no custom JVP rule computes its primal output from a tangent."
        )
    return [result.get_known() for result in results[:count]], nonzeros, jaxpr, consts


def backward_pass(
    jaxpr: Jaxpr, consts: Sequence[Any], primals_in: Sequence[Any], cotangents: Sequence[Any]
) -> list[Any]:
    """Transpose a jaxpr that is linear in the inputs given as `UndefinedPrimal`: a cotangent or `Zero` for each."""
    known = dict(zip(jaxpr.constvars, consts, strict=True))
    known.update((var, x) for var, x in zip(jaxpr.invars, primals_in, strict=True) if type(x) is not UndefinedPrimal)
    totals: dict[Any, Any] = {}
    reached: set[Any] = set()  # what a user's rule depends on, whether or not that gave it a cotangent

    def read(atom: Any) -> Any:
        return atom.val if type(atom) is Literal else known[atom] if atom in known else UndefinedPrimal(atom.aval)

    def accumulate(atom: Any, cotangent: Any) -> None:
        if cotangent is None or type(cotangent) is Zero or type(atom) is Literal or atom in known:
            return
        if hooks.meshes_exist:
            cotangent = hooks.conform(cotangent, atom.aval, True)
        totals[atom] = hooks.add(totals[atom], cotangent) if atom in totals else cotangent

    def take(var: Any) -> Any:
        return totals.pop(var) if var in totals else Zero(var.aval)

    outer_source = state.source
    try:
        linear_eqns = []
        for eqn in jaxpr.eqns:
            for atom in eqn.invars:
                if type(atom) is not Literal and atom not in known:
                    linear_eqns.append(eqn)
                    break
            else:
                state.source = eqn.source_info or outer_source
                result = eqn.primitive.bind(*map(read, eqn.invars), **eqn.primitive.get_bind_params(eqn.params))
                known.update(zip(eqn.outvars, result if eqn.primitive.multiple_results else [result]))
        for atom, cotangent in zip(jaxpr.outvars, cotangents, strict=True):
            accumulate(atom, cotangent)
        for eqn in reversed(linear_eqns):
            primitive = eqn.primitive
            if not eqn.effects and totals.keys().isdisjoint(eqn.outvars):
                if reached.isdisjoint(eqn.outvars):
                    continue
                if primitive not in user_transposes:
                    reached.update(eqn.invars)
                    continue
            if primitive in user_transposes:
                reached.update(eqn.invars)
            state.source = eqn.source_info or outer_source
            rule = primitive_transposes.get(primitive) or get_primitive_transpose(primitive)
            incoming = [take(var) for var in eqn.outvars] if primitive.multiple_results else take(eqn.outvars[0])
            params = hooks.placed_params(eqn) if hooks.meshes_exist else eqn.params
            for atom, cotangent in zip(eqn.invars, rule(incoming, *map(read, eqn.invars), **params) or ()):
                accumulate(atom, cotangent)
    except NotImplementedError as error:
        if state.source is not None and "\nAt " not in str(error):
            error.args = (f"{error}\nAt {state.source}.",)
        raise
    finally:
        state.source = outer_source
    return [take(var) for var in jaxpr.invars]


def transpose_function(
    function: Callable[..., Sequence[Any]], args: Sequence[Any], cotangents: Sequence[Any]
) -> list[Any]:
    """A transpose rule for a flat function, which may also do work that is not linear on its known arguments."""
    linear = [type(x) is UndefinedPrimal for x in args]
    inputs = [pe.PartialVal.unknown(x.aval) if flag else pe.PartialVal.known(x) for x, flag in zip(args, linear)]
    jaxpr, results, residuals = pe.trace_to_jaxpr_nounits(function, inputs)
    incoming = select([not result.is_known() for result in results], cotangents)
    return merge(linear, [None] * len(args), backward_pass(jaxpr, residuals, select(linear, args), incoming))


@memoised
def transpose_jaxpr(
    jaxpr: ClosedJaxpr, linear: Sequence[bool], nonzeros: Sequence[bool], instantiate: bool | Sequence[bool] = False
) -> tuple[ClosedJaxpr, list[bool]]:
    """A jaxpr from (the other inputs, nonzero cotangents) to the linear inputs' cotangents, and which those are.

    Both `instantiate` and the flags that come back have an entry for each linear input.
    """
    known_avals = select(negated(linear), jaxpr.in_avals)
    # The outputs are tangents already, or the integers of a function that `linear_transpose` was given.
    cotangent_avals = jaxpr.out_avals
    forced = one_each(instantiate, sum(linear))
    nonzeros_out: list[bool] = []

    def transposed(*args: Any) -> list[Any]:
        primals = merge(linear, args[: len(known_avals)], map(UndefinedPrimal, select(linear, jaxpr.in_avals)))
        given = iter(args[len(known_avals) :])
        cotangents = [next(given) if flag else Zero(aval) for flag, aval in zip(nonzeros, cotangent_avals)]
        results = select(linear, backward_pass(jaxpr.jaxpr, jaxpr.consts, primals, cotangents))
        results = [instantiate_zeros(x) if force else x for x, force in zip(results, forced, strict=True)]
        nonzeros_out.extend(type(x) is not Zero for x in results)
        return select(nonzeros_out, results)

    return trace_closed(transposed, known_avals + select(nonzeros, cotangent_avals)), nonzeros_out


def apply_linear(jaxpr: Jaxpr, consts: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
    """Evaluate a jaxpr from `linearize_flat`."""
    return eval_jaxpr(jaxpr, consts, *map(instantiate_zeros, tangents))


def jvp(
    fun: Any, primals: Any, tangents: Any, has_aux: bool = False, instantiate: bool = True, transform_stack: bool = True
) -> tuple[Any, ...]:
    """`cotan.jvp` without its checks. Tangents may be `Zero`, and those that come out stay so unless `instantiate`."""
    inputs, in_tree = tree_flatten(primals)
    flat = OnLeaves(fun, in_tree, has_aux)
    outputs, results = jvp_flat(flat, inputs, in_tree.flatten_up_to(tangents))
    pair = (
        flat.out_tree.unflatten(outputs),
        flat.out_tree.unflatten(map(materialise, results) if instantiate else results),
    )
    return (*pair, flat.aux) if has_aux else pair


def linearize(traceable: Any, primals_ft: Any, has_aux: bool = False, is_vjp: bool = False) -> tuple[Any, ...]:
    """A function's result, which of its leaves have no tangent, and a linear jaxpr and its constants for the rest."""
    inputs, in_tree = tree_flatten(primals_ft)
    flat = OnLeaves(traceable, in_tree, has_aux)
    outputs, nonzeros, jaxpr, consts = linearize_flat(flat, inputs)
    parts = flat.out_tree.unflatten(outputs), negated(nonzeros), jaxpr, consts
    return (*parts, flat.aux) if has_aux else parts


def get_primitive_transpose(p: Primitive) -> Callable[..., Any]:
    """A primitive's transpose rule."""
    if p not in primitive_transposes:
        raise NotImplementedError(
            f"Transpose rule (for reverse-mode differentiation) for '{p}' not implemented. "
            "A tangent must be a linear function of the input tangents; for a new linear primitive, "
            "add a rule to ad.primitive_transposes."
        )
    return primitive_transposes[p]


def add_jaxvals(x: Any, y: Any) -> Any:
    """The sum of two tangents that are not `Zero`."""
    return hooks.add(x, y)


def __getattr__(name: str) -> Any:
    if name != "add_jaxvals_p":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return hooks.add_primitive


def defjvp2(primitive: Primitive, *jvprules: Callable[..., Any] | None) -> None:
    """Differentiate a primitive by a rule `(tangent, output, *inputs, **params)` for each input, or None for zero."""

    def rule(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        out = primitive.bind(*primals, **params)
        terms = [
            share(t, out, *primals, **params) for share, t in zip(jvprules, tangents) if share and type(t) is not Zero
        ]
        return out, sum_tangents([Zero.from_primal_value(out), *terms])

    primitive_jvps[primitive] = rule


def defjvp(primitive: Primitive, *jvprules: Callable[..., Any] | None) -> None:
    """`defjvp2`, for rules `(tangent, *inputs, **params)`."""

    def ignoring_output(share: Callable[..., Any]) -> Callable[..., Any]:
        return lambda tangent, out, /, *primals, **params: share(tangent, *primals, **params)

    defjvp2(primitive, *[share and ignoring_output(share) for share in jvprules])


def deflinear2(primitive: Primitive, transpose_rule: Callable[..., Any]) -> None:
    """Declare a primitive linear in all its inputs together, with `transpose_rule(cotangent, *inputs, **params)`."""

    def rule(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        return primitive.bind(*primals, **params), primitive.bind(*map(instantiate_zeros, tangents), **params)

    def transpose(cotangent: Any, *args: Any, **params: Any) -> Any:
        return [None] * len(args) if type(cotangent) is Zero else transpose_rule(cotangent, *args, **params)

    primitive_jvps[primitive], primitive_transposes[primitive] = rule, transpose


def deflinear(primitive: Primitive, transpose_rule: Callable[..., Any]) -> None:
    """`deflinear2`, for `transpose_rule(cotangent, **params)`."""
    deflinear2(primitive, lambda cotangent, /, *args, **params: transpose_rule(cotangent, **params))


def defbilinear(prim: Primitive, lhs_rule: Callable[..., Any], rhs_rule: Callable[..., Any]) -> None:
    """Declare a primitive linear in each of its two inputs. A rule `(cotangent, x, y, **params)` transposes each."""

    def transpose(cotangent: Any, x: Any, y: Any, /, **params: Any) -> list[Any]:
        if is_undefined_primal(x) and is_undefined_primal(y):
            raise NotImplementedError(f"{prim} cannot be transposed in both of its inputs at once: that is not linear.")
        wanted = [type(cotangent) is not Zero and is_undefined_primal(operand) for operand in (x, y)]
        return [rule(cotangent, x, y, **params) if flag else None for rule, flag in zip((lhs_rule, rhs_rule), wanted)]

    defjvp(
        prim,
        lambda t, x, y, /, **params: prim.bind(t, y, **params),
        lambda t, x, y, /, **params: prim.bind(x, t, **params),
    )
    primitive_transposes[prim] = transpose
