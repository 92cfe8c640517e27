"""Run a program that has ragged sizes in its types on arrays that are padded to their bounds.

Padding holds any values, NaN included. Whatever computes on it gets it overwritten first: with an identity where it
would reach a result, and otherwise with ones. Each of those selects also keeps padding out of the cotangents.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from cotan import lax
from cotan._core import dtypes
from cotan._core.array import typeof
from cotan._core.jaxpr import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params, memoised
from cotan._core.lists import split_list
from cotan._core.sizes import Length, RaggedSize, bint
from cotan._core.source import with_user_line
from cotan._core.staging import trace_closed
from cotan._core.trace import state
from cotan._core.tree import tree_flatten
from cotan.interpreters import ad, batching
from cotan.interpreters._tracing import trace_tree
from cotan.lax._convert import convert
from cotan.lax._custom_call import FlatFunction, ForwardRule, ReverseRule
from cotan.lax._ragged import fill_beyond, relabel_p

Lengths = dict[Length, Any]  # one example's value of each unknown
_LOWEST, _HIGHEST = functools.partial(dtypes.extreme, largest=False), functools.partial(dtypes.extreme, largest=True)

# Primitives that combine the elements along an axis, and the value that makes no difference to them.
_IDENTITIES: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("reduce_sum", "reduce_or", "reduce_xor", "cumsum", "dot_general", "raise_if"), lambda dtype: 0),
    **dict.fromkeys(("reduce_prod", "cumprod"), lambda dtype: 1),
    **dict.fromkeys(("reduce_max", "argmax", "cummax", "cumlogsumexp"), _LOWEST),
    **dict.fromkeys(("reduce_min", "argmin", "cummin"), _HIGHEST),
    "reduce_and": lambda dtype: dtypes.extreme(dtype, True) if dtypes.kind(dtype) != "i" else -1,
}
# Primitives that leave padding where it is, as long as their ragged axes come out as they went in.
_MOVERS = {
    *"broadcast_in_dim transpose squeeze iota concatenate stack unstack split rev reshape".split(),
    *"gather sort bitcast_convert_type copy stop_gradient name".split(),
    "optimization_barrier",
}
_SCATTERS = {"scatter-add": "reduce_sum", "scatter-min": "reduce_min", "scatter-max": "reduce_max"}
_CALLS = ("jit", "remat2", "composite")


def ragged_axes(aval: Any) -> list[int]:
    return [axis for axis, size in enumerate(getattr(aval, "shape", ())) if type(size) is RaggedSize]


def _is_ragged(atom: Any) -> bool:
    named = getattr(getattr(atom.aval, "dtype", None), "dynamic_size", None) is not None
    return named or bool(ragged_axes(atom.aval)) or (type(atom) is Literal and type(atom.val) is RaggedSize)


def _involves_sizes(eqn: JaxprEqn) -> bool:
    return any(map(_is_ragged, (*eqn.invars, *eqn.outvars))) or any(map(_has_sizes, jaxprs_in_params(eqn.params)))


@memoised
def _has_sizes(jaxpr: Jaxpr) -> bool:
    return any(map(_is_ragged, jaxpr.outvars)) or any(map(_involves_sizes, jaxpr.eqns))


def _bounded(value: Any) -> Any:
    """A parameter with every ragged size replaced by its bound."""
    if type(value) is tuple:
        return tuple(map(_bounded, value))
    return value.bound if type(value) is RaggedSize else bint(value.bound) if type(value) is bint else value


def _padded_type(aval: Any) -> Any:
    return aval.update(shape=_bounded(aval.shape), dtype=_bounded(aval.dtype))


def _value_of(size: RaggedSize, lengths: Lengths) -> Any:
    if not all(length in lengths for length in size.lengths):
        raise NotImplementedError(with_user_line(f"The size {size} belongs to another vmap. Ragged vmaps do not nest."))
    first, *others = [lengths[length] for length in size.lengths]
    return math.prod([*others, size.factor] if size.factor != 1 else others, start=first)


def masked(x: Any, aval: Any, lengths: Lengths, identity: Callable[[Any], Any]) -> Any:
    """`x`, the padded form of a value of type `aval`, with `identity(dtype)` in its padding."""
    for axis in ragged_axes(aval) if aval.kind in "biufc" else ():
        x = fill_beyond(x, axis, _value_of(aval.shape[axis], lengths), identity)
    return x


def _unsupported(eqn: JaxprEqn) -> NoReturn:
    types = ", ".join(str(atom.aval) for atom in eqn.invars)
    raise NotImplementedError(
        f"Ragged vmap cannot apply {eqn.primitive} to {types} in this way. Along a ragged axis, use elementwise "
        f"operations, reductions and contractions.\nAt {eqn.source_info}."
    )


def _layout(shape: Sequence[Any]) -> Iterator[Any]:
    """The ragged sizes of a shape and the products of the fixed sizes between them: what a reshape must keep."""
    for is_ragged, run in itertools.groupby(shape, lambda size: type(size) is RaggedSize):
        if is_ragged:
            yield from run
        elif (count := math.prod(run)) != 1:
            yield count


def _keeps_padding_in_place(eqn: JaxprEqn) -> bool:
    name, params = eqn.primitive.name, eqn.params
    if name in ("broadcast_in_dim", "transpose", "iota", "optimization_barrier"):
        return True
    first, out = eqn.invars[0].aval, eqn.outvars[0].aval
    if name == "reshape":
        return params["dimensions"] is None and list(_layout(first.shape)) == list(_layout(out.shape))
    moved = params["dimensions"] if name == "rev" else [params["dimension"]] if name == "sort" else []
    if name == "gather":
        moved = params["dimension_numbers"].start_index_map
    sizes = [[aval.shape[axis] for axis in ragged_axes(aval)] for aval in (first, out)]
    # A table of fixed size may be read at ragged positions.
    return set(moved).isdisjoint(ragged_axes(first)) and (sizes[0] == sizes[1] or name == "gather")


def _elementwise_operands(eqn: JaxprEqn, args: Sequence[Any], lengths: Lengths) -> list[Any]:
    """The operands, with ones in the padding of the result. They are broadcast first, or cotangents would sum it."""
    out = eqn.outvars[0].aval
    if out.kind not in "fc" or not ragged_axes(out):
        return list(args)
    spread = [lax.broadcast_in_dim(x, _bounded(out.shape), range(typeof(x).ndim)) for x in args]
    return [masked(x, out, lengths, lambda dtype: 1) if typeof(x).kind in "fc" else x for x in spread]


def _with_lengths(jaxpr: ClosedJaxpr, lengths: Lengths) -> ClosedJaxpr:
    """The padded form of a loop's or a branch's jaxpr. It takes the lengths first."""

    def padded(*values: Any) -> list[Any]:
        return run_padded(jaxpr, dict(zip(lengths, values)), values[len(lengths) :])

    return trace_closed(padded, [*map(typeof, lengths.values()), *map(_padded_type, jaxpr.in_avals)])


def _control_flow(eqn: JaxprEqn, args: Sequence[Any], lengths: Lengths) -> list[Any]:
    params, extra = dict(eqn.params), list(lengths.values())
    if eqn.primitive is lax.cond_p:
        params["branches"] = tuple(_with_lengths(branch, lengths) for branch in params["branches"])
        return lax.cond_p.bind(args[0], *extra, *args[1:], **params)
    if eqn.primitive is lax.scan_p:
        params.update(jaxpr=_with_lengths(params["jaxpr"], lengths), num_consts=params["num_consts"] + len(extra))
        return lax.scan_p.bind(*extra, *args, **params)
    for_cond, rest = split_list(args, params["cond_nconsts"])
    for part in ("cond", "body"):
        params[f"{part}_jaxpr"] = _with_lengths(params[f"{part}_jaxpr"], lengths)
        params[f"{part}_nconsts"] += len(extra)
    return lax.while_p.bind(*extra, *for_cond, *extra, *rest, **params)


def _call_padded(function: Callable[..., Any], args: Any, avals: Any, lengths: Lengths) -> tuple[Any, list[Any]]:
    """Trace a function of pytrees at ragged types, and run it on padded values. Also gives its outputs' types."""
    leaves, in_tree = tree_flatten(args)
    jaxpr, captured, out_tree = trace_tree(function, in_tree, avals, "a ragged vmap")
    return out_tree.unflatten(run_padded(jaxpr, lengths, [*captured, *leaves])), jaxpr.out_avals


def _retyped(tangents: Sequence[Any], avals: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Tangents whose `Zero`s have these primal types, and the types of the others."""
    wanted = [aval.to_tangent_aval() for aval in avals]
    given = [aval for t, aval in zip(tangents, wanted) if type(t) is not ad.Zero]
    return [ad.Zero(aval) if type(t) is ad.Zero else t for t, aval in zip(tangents, wanted)], given


def _custom_call(eqn: JaxprEqn, args: Sequence[Any], lengths: Lengths) -> list[Any]:
    """A call with a custom derivative, whose function and rule take the lengths first."""
    jaxpr, rule, count = eqn.params["call_jaxpr"], eqn.params["rule"], len(lengths)
    padded_inputs, padded_outputs = (list(map(_padded_type, avals)) for avals in (jaxpr.in_avals, jaxpr.out_avals))

    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        tangents, avals = _retyped(tangents[count:], jaxpr.in_avals)
        inputs = primals[count:], tangents
        results, _ = _call_padded(rule.function, inputs, jaxpr.in_avals + avals, dict(zip(lengths, primals)))
        return results[0], _retyped(results[1], padded_outputs)[0]

    def forward(primals: Sequence[Any], perturbed: Sequence[bool]) -> tuple[list[Any], list[Any], Any]:
        found = []

        def arrays_only(*inputs: Any) -> tuple[Any, Any]:
            *results, inner_backward = rule.function(inputs, perturbed[count:])
            found.append(inner_backward)
            return tuple(results)

        def backward(saved: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
            cotangents, avals = _retyped(cotangents, jaxpr.out_avals)
            now, types = dict(zip(lengths, saved)), out_avals[len(outputs) :] + avals
            results = _retyped(_call_padded(found[0], (saved[count:], cotangents), types, now)[0], padded_inputs)[0]
            cleared = [
                x if type(x) is ad.Zero else masked(x, a, now, lambda _: 0) for x, a in zip(results, jaxpr.in_avals)
            ]
            return [*map(ad.Zero.from_primal_value, saved[:count]), *cleared]

        current = dict(zip(lengths, primals))
        (outputs, residuals), out_avals = _call_padded(arrays_only, tuple(primals[count:]), jaxpr.in_avals, current)
        return outputs, [*primals[:count], *residuals], backward

    padded = _with_lengths(jaxpr, lengths)
    padded_rule = ForwardRule(jvp, rule.name) if isinstance(rule, ForwardRule) else ReverseRule(forward, rule.name)
    return eqn.primitive.bind(*lengths.values(), *args, subfuns=(FlatFunction(padded, padded), padded_rule))


def _run_equation(eqn: JaxprEqn, args: Sequence[Any], lengths: Lengths) -> Any:
    primitive, name = eqn.primitive, eqn.primitive.name
    if not _involves_sizes(eqn):
        return primitive.bind(*args, **primitive.get_bind_params(eqn.params))
    if primitive is relabel_p:
        return args[0]
    if name in _CALLS:
        return run_padded(eqn.params["jaxpr"], lengths, args)
    if name in ("cond", "scan", "while"):
        return _control_flow(eqn, args, lengths)
    if name in ("custom_jvp_call", "custom_vjp_call"):
        return _custom_call(eqn, args, lengths)
    if (identity := batching.reduction_identities.get(primitive) or _IDENTITIES.get(name)) is not None:
        args = [masked(x, atom.aval, lengths, identity) for x, atom in zip(args, eqn.invars)]
    elif name in _SCATTERS and not ragged_axes(eqn.outvars[0].aval):
        # The padding's updates change nothing wherever they land, but they may land where others do.
        updates = masked(args[2], eqn.invars[2].aval, lengths, _IDENTITIES[_SCATTERS[name]])
        return primitive.bind(*args[:2], updates, **eqn.params | {"unique_indices": False, "indices_are_sorted": False})
    elif name in _MOVERS:
        if not _keeps_padding_in_place(eqn):
            _unsupported(eqn)
    elif getattr(primitive, "elementwise", False) or primitive in batching.elementwise_primitives:
        args = _elementwise_operands(eqn, args, lengths)
    elif any(ragged_axes(atom.aval) for atom in (*eqn.invars, *eqn.outvars)):
        _unsupported(eqn)
    return primitive.bind(*args, **{key: _bounded(value) for key, value in eqn.params.items()})


def run_padded(jaxpr: ClosedJaxpr, lengths: Lengths, args: Sequence[Any]) -> list[Any]:
    """The padded outputs of a jaxpr, for one example."""
    env = dict(zip((*jaxpr.jaxpr.constvars, *jaxpr.invars), (*jaxpr.consts, *args), strict=True))

    def read(atom: Any) -> Any:
        if type(atom) is not Literal:
            return env[atom]
        if type(atom.val) is RaggedSize:
            return convert(_value_of(atom.val, lengths), atom.aval.dtype, atom.aval.weak_type)
        return atom.val

    outer_source = state.source
    try:
        for eqn in jaxpr.eqns:
            state.source = eqn.source_info or outer_source
            result = _run_equation(eqn, list(map(read, eqn.invars)), lengths)
            env.update(zip(eqn.outvars, result if eqn.primitive.multiple_results else [result], strict=True))
    finally:
        state.source = outer_source
    return list(map(read, jaxpr.outvars))
