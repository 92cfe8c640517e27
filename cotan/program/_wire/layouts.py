"""The short layouts of the common operations. An operation that does not fit its kind's is written in full."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cotan import lax
from cotan.program._operations import Kind

_NUMBERS = {"gather": lax.GatherDimensionNumbers, "scatter": lax.ScatterDimensionNumbers}
_MODES = tuple(lax.GatherScatterMode[name] for name in ("CLIP", "FILL_OR_DROP", "PROMISE_IN_BOUNDS", "ONE_HOT"))
_ADDRESSING = {"mode": "mode", "unique_indices": "flag", "indices_are_sorted": "flag"}


class Layout(NamedTuple):
    operands: int | None  # None for a list
    fields: Mapping[str, str] = {}  # the parameters that follow the operands, and how each is written
    fixed: Mapping[str, Any] = {}  # the parameters that always have one value


LAYOUTS = {
    Kind.unary: Layout(1),
    Kind.binary: Layout(2),
    Kind.iota: Layout(0, {"dtype": "dtype", "shape": "dims", "dimension": "u32"}, {"sharding": None}),
    Kind.broadcast: Layout(1, {"shape": "dims"}, {"sharding": None}),
    Kind.broadcast_in_dim: Layout(1, {"shape": "dims", "broadcast_dimensions": "axes"}, {"sharding": None}),
    Kind.reshape: Layout(1, {"new_sizes": "dims"}, {"dimensions": None, "sharding": None}),
    Kind.transpose: Layout(1, {"permutation": "axes"}),
    Kind.reduce: Layout(1, {"axes": "axes"}),
    Kind.gather: Layout(
        2, {"dimension_numbers": "gather", "slice_sizes": "shape", **_ADDRESSING, "fill_value": "value"}
    ),
    Kind.scatter_add: Layout(
        3, {"dimension_numbers": "scatter", **_ADDRESSING}, {"update_jaxpr": None, "update_consts": ()}
    ),
    Kind.sparse_cross_entropy: Layout(2, {"axis": "u32"}),
    Kind.dot_general: Layout(
        2, {"dimension_numbers": "dot", "precision": "value", "preferred_element_type": "value"}, {"out_sharding": None}
    ),
    Kind.compare: Layout(2),
    Kind.select: Layout(3),
    Kind.custom_call: Layout(None, {"target": "string", "version": "u32", "result": "type"}),
}


def implied(kind: Kind, name: str, written: Mapping[str, Any], ranks: Sequence[int]) -> dict[str, Any]:
    """The parameters that a short layout leaves out, given those that it has and the ranks of the operands."""
    params = dict(LAYOUTS[kind].fixed)
    if kind is Kind.broadcast:
        params["broadcast_dimensions"] = tuple(range(len(written["shape"]) - ranks[0], len(written["shape"])))
    return params | {"out_sharding": None} if name == "reduce_sum" else params


def has_names(layout: Layout) -> bool:
    """Whether the names of the result's axes are written, and not inferred."""
    return not {"dims", "type"}.isdisjoint(layout.fields.values())


def write_field(sink: Any, form: str, x: Any, result: Any) -> None:
    if form == "dims":
        sink.dims(result.names, x)
    elif form == "type":
        sink.spec(result)
    elif form in ("axes", "shape"):
        sink.list(x, sink.u32 if form == "axes" else sink.extent)
    elif form in (*_NUMBERS, "dot"):
        for axes in (*x[0], *x[1]) if form == "dot" else x:
            sink.list(axes, sink.u32)
    elif form in ("mode", "flag"):
        sink.u32(_MODES.index(x) if form == "mode" else x)
    else:
        getattr(sink, form)(x)


def read_field(source: Any, form: str) -> tuple[Any, Sequence[str] | None]:
    """A parameter, and the names of the result's axes if it gives them."""
    if form == "dims":
        return source.dims()[::-1]
    if form == "type":
        spec = source.spec()
        return spec.aval, spec.names
    if form in ("axes", "shape"):
        return source.list(source.u32 if form == "axes" else source.extent), None
    if form in (*_NUMBERS, "dot"):
        lists = tuple(source.list(source.u32) for _ in range(4 if form == "dot" else 5))
        return (lists[:2], lists[2:]) if form == "dot" else _NUMBERS[form](*lists), None
    if form in ("mode", "flag"):
        return source.choice(_MODES if form == "mode" else (False, True), form), None
    return getattr(source, form)(), None
