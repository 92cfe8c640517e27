"""What types say about a mesh: the manual axes that a value varies over, and its sharding over explicit axes.

No primitive has rules of its own for these. An operand that varies over fewer axes than the others is broadcast
without a trace in the program, as a scalar is; transposition then sums its cotangent over the axes that it lacks.
"""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn

from cotan._core.array import Array, typeof
from cotan._core.avals import ShapedArray, ShapeDtypeStruct
from cotan._core.config import settings
from cotan._core.jaxpr import ClosedJaxpr, JaxprEqn, memoised
from cotan._core.lists import split_list
from cotan._core.primitive import Primitive
from cotan._core.sharding import (
    UNCONSTRAINED,
    NamedSharding,
    PartitionSpec,
    ShardingTypeError,
    ambiguity_allowed,
    entry_names,
    typed,
)
from cotan._core.source import with_user_line
from cotan._core.staging import trace_closed
from cotan._core.trace import state
from cotan._core.typing import Params
from cotan._parallel.arrays import ShardedArray
from cotan._parallel.relations import relation
from cotan.lax._collectives import psum_invariant_p, pvary
from cotan.lax._placement import sharding_constraint_p

Names = frozenset[Hashable]
_NONE: Names = frozenset()


def _is_placed(aval: Any) -> bool:
    return type(aval) is ShapedArray and (aval._sharding is not None or bool(aval.vma))


def _varying(avals: Sequence[Any]) -> Names:
    return _NONE.union(*[getattr(aval, "vma", _NONE) for aval in avals])


def conform(x: Any, aval: Any, is_cotangent: bool) -> Any:
    found = typeof(x)
    if not (_is_placed(found) or _is_placed(aval)):
        return x
    if is_cotangent and (extra := found.vma - aval.vma):
        x = psum_invariant_p.bind(x, axes=tuple(sorted(extra, key=str)), axis_index_groups=None)
    if is_cotangent and found._sharding != aval._sharding:
        mesh = (aval._sharding or found._sharding).mesh
        entries = [UNCONSTRAINED if entry is None and mesh.auto_axes else entry for entry in aval.sharding.spec]
        x = sharding_constraint_p.bind(x, sharding=NamedSharding(mesh, PartitionSpec(*entries)))
    return pvary(x, aval.vma)


def placed_like(x: Any, model: Any) -> Any:
    if not isinstance(model, (Array, ShapeDtypeStruct)):
        return x
    aval = model.aval if isinstance(model, Array) else typeof(model)
    sharding = model._sharding if type(model) is ShardedArray else getattr(aval, "_sharding", None)
    if x.shape == model.shape and sharding is not None:
        x = sharding_constraint_p.bind(x, sharding=sharding)
    return pvary(x, aval.vma)


def _joined(own: Any, given: Any, more: Names = _NONE) -> Any:
    """The type of a body's input that is given a value, or a slice of a value, of another type."""
    if type(own) is not ShapedArray:
        return own
    sharding = given._sharding and given._sharding.update(spec=given._sharding.spec[given.ndim - own.ndim :])
    return typed(own.update(vma=own.vma | given.vma | more), sharding or own._sharding)


@memoised
def _retyped(jaxpr: ClosedJaxpr, avals: Sequence[Any], varying: Sequence[Names] = ()) -> ClosedJaxpr:
    """A jaxpr for inputs of other types, whose first outputs vary over at least the given axes."""
    if list(avals) == jaxpr.in_avals and all(names <= aval.vma for names, aval in zip(varying, jaxpr.out_avals)):
        return jaxpr

    def widened(*args: Any) -> list[Any]:
        outputs = jaxpr(*args)
        return [*map(pvary, outputs, varying), *outputs[len(varying) :]]

    with ambiguity_allowed(True):
        return trace_closed(widened, avals)


def _loop_body(body: ClosedJaxpr, avals: Sequence[Any], first: int, count: int, more: Names = _NONE) -> ClosedJaxpr:
    """A loop's body, with carries that vary over every axis that they come to vary over."""
    consts, carry, xs = split_list(list(map(_joined, body.in_avals, avals)), first, count)
    while True:
        typed_body = _retyped(body, consts + carry + xs, [aval.vma for aval in carry])
        widened = [x.update(vma=x.vma | y.vma | more) for x, y in zip(carry, typed_body.out_avals)]
        if widened == carry:
            return typed_body
        carry = widened


def _typed_bodies(name: str, avals: Sequence[Any], params: Params) -> tuple[Params, list[Any]] | None:
    """For a call or a control-flow primitive: its jaxprs typed for these operands, and its results' types."""
    if name in ("jit", "remat2"):
        jaxpr = _retyped(params["jaxpr"], list(map(_joined, params["jaxpr"].in_avals, avals)))
        return {"jaxpr": jaxpr}, jaxpr.out_avals
    if name in ("custom_jvp_call", "custom_vjp_call"):
        return {}, params["call_jaxpr"].out_avals
    if name == "scan":
        body = _loop_body(params["jaxpr"], avals, params["num_consts"], params["num_carry"])
        return {"jaxpr": body}, body.out_avals
    if name == "while":
        test_consts, rest = split_list(avals, params["cond_nconsts"])
        first, test, more = params["body_nconsts"], params["cond_jaxpr"], _NONE
        while True:
            body = _loop_body(params["body_jaxpr"], rest, first, len(rest) - first, more)
            test = _retyped(test, list(map(_joined, test.in_avals, test_consts + body.in_avals[first:])))
            if test.out_avals[0].vma <= more:
                return {"cond_jaxpr": test, "body_jaxpr": body}, body.out_avals
            more = test.out_avals[0].vma
    if name == "cond":
        # Devices may take different branches, so no sum over the index's axes can be left inside one.
        index, branches = avals[0].vma, params["branches"]
        inputs = [_joined(own, given, index) for own, given in zip(branches[0].in_avals, avals[1:])]
        varying = [_varying(column) | index for column in zip(*[_retyped(x, inputs).out_avals for x in branches])]
        branches = tuple(_retyped(branch, inputs, varying) for branch in branches)
        return {"branches": branches}, branches[0].out_avals
    return None


def placed_params(eqn: JaxprEqn) -> Params:
    if eqn.primitive.cache_types or not any(_is_placed(atom.aval) for atom in (*eqn.invars, *eqn.outvars)):
        return eqn.params
    found = _typed_bodies(eqn.primitive.name, [atom.aval for atom in eqn.invars], eqn.params)
    return eqn.params if found is None else eqn.params | found[0]


def _ambiguous(primitive: Primitive, avals: Sequence[Any], problem: str) -> NoReturn:
    raise ShardingTypeError(
        with_user_line(
            f"{primitive} operation with inputs {', '.join(aval.str_short(True) for aval in avals)}: {problem} "
            "Reshard an operand, give the operation an `out_sharding`, or call it under auto_axes."
        )
    )


def _explicit(primitive: Primitive, avals: Sequence[Any], params: Params, results: Sequence[Any]) -> list[Any]:
    """The results' shardings: an axis is split as the operands' axes with its label are."""
    mesh = next((aval._sharding.mesh for aval in avals if getattr(aval, "_sharding", None) is not None), None)
    if mesh is None:
        return [None] * len(results)
    # Only the user's own operations are refused. Derivatives and other replayed programs are Cotan's to settle.
    strict = state.source is None and not settings.cotan_ambiguity_allowed
    refuse = functools.partial(_ambiguous, primitive, avals) if strict else lambda problem: None
    found = relation(primitive, [x.shape for x in avals], [x.shape for x in results], params)
    found = found.by_position() if found.keeps_splitting else found
    splits: dict[Hashable, list[Any]] = {}
    for aval, labels in zip(avals, found.operands):
        for label, entry in zip(labels, aval.sharding.spec):
            if label is not None and entry is not None:
                splits.setdefault(label, []).append(entry)
    if primitive.name == "gather" and any(
        entry and label in (None, ("indexed", axis))
        for axis, (entry, label) in enumerate(zip(avals[0].sharding.spec, found.operands[0]))
    ):
        refuse("an indexed axis is split. Use `.at[...].get(out_sharding=)` to say how the result should be.")
    for label, entries in splits.items():
        if len(set(entries)) > 1:
            refuse(f"they have incompatible shardings, as one axis is split over both {entries[0]} and {entries[1]}.")
        if primitive.name == "dot_general" and len(entries) > 1 and label not in found.results[0]:
            refuse("Contracting dimensions are sharded, so it is ambiguous how the output should be sharded.")
    shardings = []
    for aval, labels in zip(results, found.results):
        spec: list[tuple[Hashable, ...]] = []
        for size, label in zip(aval.shape, labels):
            names = entry_names(splits.get(label, [None])[0])
            if repeated := set(names).intersection(sum(spec, ())):
                refuse(f"it produces an illegally sharded result, with two axes split over {repeated.pop()}.")
                names = ()
            spec.append(() if size % math.prod(mesh.shape[name] for name in names) else names)
        shardings.append(NamedSharding(mesh, PartitionSpec(*spec)))
    return shardings


def _check_no_promotion(primitive: Primitive, avals: Sequence[Any], params: Params) -> None:
    needed = _varying(avals).union(params["axes"] if primitive is psum_invariant_p else ())
    arrays = [aval for aval in avals if type(aval) is ShapedArray and aval.ndim]
    if primitive.name != "optimization_barrier" and any(aval.vma != needed for aval in arrays):
        raise ValueError(
            with_user_line(
                f"{primitive} requires varying manual axes to match, but needs {set(needed)} and got "
                f"{', '.join(aval.str_short(True) for aval in avals)}. auto_pcast is off, so use "
                "lax.pcast(x, axis, to='varying') on the operand that the devices share."
            )
        )


def place_types(primitive: Primitive, avals: Sequence[Any], params: Params, result: Any) -> Any:
    results = list(result[0]) if primitive.multiple_results else [result[0]]
    if primitive.name in ("shard_map", "sharding_constraint"):
        return result
    in_manual_region = bool(settings.cotan_checked_axes) and not primitive.cache_types
    if not (in_manual_region or any(map(_is_placed, (*avals, *results)))):
        return None
    if (bodies := _typed_bodies(primitive.name, avals, params)) is not None:
        varying = [aval.vma for aval in bodies[1]]
        shardings = [
            x._sharding and x._sharding.update(spec=(None,) * (outer.ndim - x.ndim) + tuple(x._sharding.spec))
            for x, outer in zip(bodies[1], results)
        ]
    else:
        names = _varying(avals)
        if not settings.jax_auto_pcast and state.source is None:
            _check_no_promotion(primitive, avals, params)
        if (rule := getattr(primitive, "varying", None)) is not None:
            names = rule(names, **params)
        varying = [aval.vma for aval in avals] if primitive.name == "optimization_barrier" else [names] * len(results)
        shardings = _explicit(primitive, avals, params, results)
    placed = [
        typed(aval.update(vma=names), sharding) if type(aval) is ShapedArray else aval
        for aval, names, sharding in zip(results, varying, shardings)
    ]
    return placed if primitive.multiple_results else placed[0], result[1]
