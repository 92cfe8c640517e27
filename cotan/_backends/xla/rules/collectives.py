"""The rule for the collectives of a partitioned program. Each device of the mesh is one of StableHLO's replicas."""

from typing import Any

from cotan import lax
from cotan._backends.xla import syntax
from cotan._backends.xla.rules.elementwise import widened
from cotan._backends.xla.rules.reductions import combiner
from cotan._backends.xla.writer import Value, Writer, rule
from cotan._core.avals import ShapedArray
from cotan.lax._typed import cast


def _among(w: Writer, groups: list[tuple[int, ...]], kind: str, how: Any, x: Value) -> Any:
    size = len(groups[0])
    members = {"replica_groups": syntax.table(groups, size)}
    if kind == "collective-permute":
        pairs = [(group[sender], group[receiver]) for group in groups for sender, receiver in how]
        return w.op("collective_permute", x, out=x.aval, source_target_pairs=syntax.table(pairs, 2))
    if kind == "all-to-all":
        return w.op("all_to_all", x, out=x.aval, split_dimension=0, concat_dimension=0, split_count=size, **members)
    if kind == "all-gather":
        stack = x.aval.update(shape=(size, *x.shape))
        return w.op("all_gather", lax.expand_dims(x, (0,)), out=stack, all_gather_dim=0, **members)
    if kind == "reduce-scatter":
        own, regions = x.aval.update(shape=(1, *x.shape[1:])), [combiner(w, how, x.dtype)]
        return lax.squeeze(w.op("reduce_scatter", x, out=own, regions=regions, scatter_dimension=0, **members), (0,))
    # These are the only reductions that every device can do as it communicates.
    if how == "sum" or (how in ("max", "min", "prod") and x.aval.kind in "iuf"):
        return w.op("all_reduce", x, out=x.aval, regions=[combiner(w, how, x.dtype)], **members)
    return getattr(lax, f"reduce_{how}")(_among(w, groups, "all-gather", None, x), (0,))


@rule("exchange")
def _exchange(w: Writer, out: list[ShapedArray], *args: Value, collective: Any, transport: Any) -> Any:
    grid = transport.grid
    groups = sorted({grid.group(position, collective.axes, collective.groups) for position in range(grid.size)})
    return [
        cast(_among(w, groups, collective.kind, collective.how, widened(x)), aval.dtype)
        if aval.nbytes
        else w.filled(aval, 0)
        for x, aval in zip(args, out)
    ]
