"""The `shard_map` primitive: a jaxpr that each device applies to its own blocks."""

import contextlib
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from cotan import lax
from cotan._core.array import typeof
from cotan._core.config import settings
from cotan._core.jaxpr import ClosedJaxpr, JaxprEqn, memoised
from cotan._core.lists import merge, partition, select, split_list
from cotan._core.mesh import AxisType, axes_as, get_abstract_mesh
from cotan._core.sharding import NamedSharding, PartitionSpec, checked_axes, entry_names, padded, spec_names, typed
from cotan._core.staging import trace_closed
from cotan._core.trace import named_axis
from cotan.interpreters import ad, batching
from cotan.interpreters import partial_eval as pe
from cotan.lax._bodies import check_types, run_compiled
from cotan.lax._builtin import Builtin
from cotan.lax._call import forward_inputs
from cotan.lax._collectives import psum_p, pvary

Specs = Sequence[PartitionSpec]
Names = tuple[Hashable, ...]


@contextlib.contextmanager
def per_device(*, mesh: Any, manual_axes: Names, check_vma: bool, **params: Any) -> Iterator[None]:
    """The context in which a body is traced or transformed."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(axes_as(mesh, manual_axes, AxisType.Manual))
        stack.enter_context(checked_axes(settings.cotan_checked_axes.union(manual_axes if check_vma else ())))
        for name in manual_axes:
            stack.enter_context(named_axis(name, mesh.shape[name]))
        yield


def block_type(aval: Any, mesh: Any, spec: PartitionSpec, check_vma: bool) -> Any:
    """The type of one device's block. Call it in the `per_device` context."""
    block = aval.update(shape=NamedSharding(mesh, spec).shard_shape(aval.shape))
    block = block.update(vma=aval.vma.union(spec_names(spec) if check_vma else ()))
    if aval._sharding is None or aval._sharding.mesh.shape_tuple != mesh.shape_tuple:
        return block
    return typed(block, aval._sharding.update(mesh=get_abstract_mesh()))


def _whole_type(block: Any, mesh: Any, spec: PartitionSpec, manual_axes: Names) -> Any:
    outer = list(map(entry_names, padded(spec, block.ndim)))
    shape = [size * math.prod(mesh.shape[name] for name in names) for size, names in zip(block.shape, outer)]
    entries = [names + entry_names(inner) for names, inner in zip(outer, block.sharding.spec)]
    aval = block.update(shape=tuple(shape), vma=block.vma.difference(manual_axes))
    return typed(aval, NamedSharding(mesh, PartitionSpec(*entries)))


def _unmentioned(spec: PartitionSpec, manual_axes: Names) -> Names:
    return tuple(name for name in manual_axes if name not in spec_names(spec))


@memoised
def _with_stacked_residuals(known: ClosedJaxpr, unknown: ClosedJaxpr, computed: Sequence[bool]) -> tuple[Any, Any]:
    """The two halves of a body, when the residuals that the first computes get a leading axis for the devices."""

    def first(*args: Any) -> list[Any]:
        outputs, residuals = split_list(known(*args), len(known.outvars) - sum(computed))
        return outputs + [lax.expand_dims(x, (0,)) for x in residuals]

    def second(*args: Any) -> list[Any]:
        residuals = [lax.squeeze(x, (0,)) if flag else x for x, flag in zip(args, computed)]
        return unknown(*residuals, *args[len(computed) :])

    avals = [aval.update(shape=(1, *aval.shape)) if flag else aval for aval, flag in zip(unknown.in_avals, computed)]
    return trace_closed(first, known.in_avals), trace_closed(second, avals + unknown.in_avals[len(computed) :])


@memoised
def _transposed(
    jaxpr: ClosedJaxpr,
    linear: Sequence[bool],
    nonzeros: Sequence[bool],
    in_specs: Specs,
    out_specs: Specs,
    *mapping: Any,
) -> tuple[ClosedJaxpr, list[bool]]:
    mesh, manual_axes, check_vma = mapping
    transposed, nonzeros_out = ad.transpose_jaxpr(jaxpr, linear, nonzeros)
    if check_vma:
        return transposed, nonzeros_out

    # Without types to say so, every device has its own copy of a shared value, and the copies' cotangents add up.
    def share(cotangent: Any, spec: PartitionSpec) -> Any:
        copies = math.prod(mesh.shape[name] for name in _unmentioned(spec, manual_axes))
        return cotangent if copies == 1 or typeof(cotangent).kind not in "fc" else cotangent / copies

    def body(*args: Any) -> list[Any]:
        known, cotangents = split_list(args, linear.count(False))
        results = transposed(*known, *map(share, cotangents, select(nonzeros, out_specs)))
        specs = select(nonzeros_out, select(linear, in_specs))
        return [psum_p.apply(x, _unmentioned(spec, manual_axes), None) for x, spec in zip(results, specs)]

    return trace_closed(body, transposed.in_avals), nonzeros_out


@memoised
def _batched(jaxpr: ClosedJaxpr, axis_data: batching.AxisData, dims: Sequence[Any], varying: Names) -> Any:
    """A batched body, in which what is batched also varies over the mesh axes that split the batch."""
    batched, dims_out = batching.batch_jaxpr2(jaxpr, axis_data, dims)
    if not varying:
        return batched, dims_out
    avals = [x if dim is None else x.update(vma=x.vma.union(varying)) for x, dim in zip(batched.in_avals, dims)]

    def body(*args: Any) -> list[Any]:
        return [x if dim is None else pvary(x, varying) for x, dim in zip(batched(*args), dims_out)]

    return trace_closed(body, avals), dims_out


class ShardMap(Builtin):
    """Its parameters are `jaxpr`, `mesh`, `manual_axes`, `in_specs`, `out_specs` and `check_vma`."""

    multiple_results = True
    cache_types = False

    def abstract(
        self, *avals: Any, jaxpr: ClosedJaxpr, mesh: Any, in_specs: Specs, out_specs: Specs, **params: Any
    ) -> Any:
        if (len(in_specs), len(out_specs)) != (len(avals), len(jaxpr.outvars)):
            raise TypeError(f"shard_map needs a spec for each input and output, got {in_specs} and {out_specs}.")
        blocks = [x.update(shape=NamedSharding(mesh, spec).shard_shape(x.shape)) for x, spec in zip(avals, in_specs)]
        check_types("shard_map", blocks, jaxpr.in_avals)
        return [_whole_type(x, mesh, spec, params["manual_axes"]) for x, spec in zip(jaxpr.out_avals, out_specs)]

    def effects(self, *avals: Any, jaxpr: ClosedJaxpr, **params: Any) -> frozenset[Any]:
        return jaxpr.effects

    def evaluate(self, *args: Any, **params: Any) -> list[Any]:
        return run_compiled(self, params["jaxpr"], args, params)

    def _rebind(self, args: Sequence[Any], params: Any, jaxpr: ClosedJaxpr, inputs: Specs, outputs: Specs) -> list[Any]:
        return self.bind(*args, **params | {"jaxpr": jaxpr, "in_specs": tuple(inputs), "out_specs": tuple(outputs)})

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        nonzeros = [type(t) is not ad.Zero for t in tangents]
        with per_device(**params):
            derived, nonzeros_out = ad.jvp_jaxpr(params["jaxpr"], nonzeros, False)
        inputs, outputs = params["in_specs"], params["out_specs"]
        specs = [*inputs, *select(nonzeros, inputs)], [*outputs, *select(nonzeros_out, outputs)]
        results = self._rebind([*primals, *select(nonzeros, tangents)], params, derived, *specs)
        values, given = split_list(results, len(outputs))
        zeros = [ad.Zero.from_primal_value(x) for x, flag in zip(values, nonzeros_out) if not flag]
        return values, merge(nonzeros_out, zeros, given)

    def partial_eval(self, trace: pe.JaxprTrace, *args: Any, **params: Any) -> list[Any]:
        unknowns = [trace.owns(x) for x in args]
        with per_device(**params):
            known, unknown, unknowns_out, avals = pe.partial_eval_jaxpr_nounits(params["jaxpr"], unknowns, False)
            known, sources = forward_inputs(known, len(avals), len(known.invars))
            known, unknown = _with_stacked_residuals(known, unknown, [source is None for source in sources])
        (known_args, unknown_args), (known_in, unknown_in) = (
            partition(unknowns, x) for x in (args, params["in_specs"])
        )
        known_out, unknown_out = partition(unknowns_out, params["out_specs"])
        stacked = [
            PartitionSpec([name for name in params["manual_axes"] if name in aval.vma or not params["check_vma"]])
            for aval in known.out_avals[len(known_out) :]
        ]
        results = self._rebind(known_args, params, known, known_in, known_out + stacked)
        fresh = zip(results[len(known_out) :], stacked)
        residuals = [next(fresh) if at is None else (known_args[at], known_in[at]) for at in sources]
        specs = {"in_specs": (*[spec for _, spec in residuals], *unknown_in), "out_specs": tuple(unknown_out)}
        staged = trace.stage(self, [x for x, _ in residuals] + unknown_args, params | specs | {"jaxpr": unknown})
        return merge(unknowns_out, results[: len(known_out)], staged)

    def transpose(self, cotangents: Sequence[Any], *args: Any, **params: Any) -> list[Any]:
        linear = [ad.is_undefined_primal(x) for x in args]
        nonzeros = [type(x) is not ad.Zero for x in cotangents]
        inputs, outputs = params["in_specs"], params["out_specs"]
        mapping = params["mesh"], params["manual_axes"], params["check_vma"]
        with per_device(**params):
            body, nonzeros_out = _transposed(params["jaxpr"], linear, nonzeros, inputs, outputs, *mapping)
        known_specs, linear_specs = partition(linear, inputs)
        specs = known_specs + select(nonzeros, outputs), select(nonzeros_out, linear_specs)
        results = self._rebind(partition(linear, args)[0] + select(nonzeros, cotangents), params, body, *specs)
        nothing = [None] * len(args)
        return merge(linear, nothing, merge(nonzeros_out, nothing, results))

    def batch_axis(self, axis_data: batching.AxisData, args: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
        mesh, jaxpr = params["mesh"], params["jaxpr"]
        split = tuple(name for name in axis_data.spmd_name or () if name in params["manual_axes"])
        (size,) = NamedSharding(mesh, PartitionSpec(split)).shard_shape((axis_data.size,))
        inner = axis_data._replace(size=size, spmd_name=None if split else axis_data.spmd_name)
        with per_device(**params):
            body, dims_out = _batched(jaxpr, inner, dims, split if params["check_vma"] else ())

        def widened(spec: PartitionSpec, aval: Any, dim: int | None) -> PartitionSpec:
            entries = padded(spec, aval.ndim)
            return spec if dim is None else PartitionSpec(*entries[:dim], split, *entries[dim:])

        inputs = list(map(widened, params["in_specs"], jaxpr.in_avals, dims))
        outputs = list(map(widened, params["out_specs"], jaxpr.out_avals, dims_out))
        return self._rebind(args, params, body, inputs, outputs), dims_out

    def dce(self, used_outputs: Sequence[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
        used, smaller = pe.dce_call(used_outputs, eqn, "jaxpr")
        if smaller is None or smaller is eqn:
            return used, smaller
        inputs, outputs = select(used, eqn.params["in_specs"]), select(used_outputs, eqn.params["out_specs"])
        return used, smaller.replace(params=smaller.params | {"in_specs": tuple(inputs), "out_specs": tuple(outputs)})


shard_map_p = ShardMap("shard_map")
