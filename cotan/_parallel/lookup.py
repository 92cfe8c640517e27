"""Indexing a split axis, as in an embedding: each device serves the indices that fall in its own block."""

from collections.abc import Sequence
from typing import Any

from cotan import lax
from cotan._core import dtypes
from cotan._core.array import typeof
from cotan._core.jaxpr import JaxprEqn
from cotan._parallel.exchange import Member
from cotan._parallel.grid import Layout
from cotan.lax._addressing import FILL_OR_DROP


def indexes_split_axis(eqn: JaxprEqn, layouts: Sequence[Layout]) -> bool:
    if not eqn.primitive.name.startswith(("gather", "scatter")):
        return False
    return any(layouts[0][axis] for axis in eqn.params["dimension_numbers"][2])


def local_indexing(member: Member, eqn: JaxprEqn, args: Sequence[Any], layout: Layout, params: Any) -> Any:
    """One device's part of a scatter, or its term of the sum that a gather is."""
    operand, indices, *updates = args
    window_dims, _, indexed = params["dimension_numbers"][:3]
    if typeof(indices).dtype.itemsize < 4:
        indices = lax.convert_element_type(indices, dtypes.int32)
    columns = list(lax.unstack(indices, axis=typeof(indices).ndim - 1))
    mine = lax.full(typeof(indices).shape[:-1], True)
    for n, axis in enumerate(indexed):
        if layout[axis]:
            number, size = typeof(indices).dtype.type, typeof(operand).shape[axis]
            start = lax.mul(lax.convert_element_type(member.index(layout[axis]), number), number(size))
            # An index that is out of bounds belongs to the device at that end, which treats it as the mode says.
            nearest = lax.clamp(number(0), columns[n], number(eqn.invars[0].aval.shape[axis] - 1))
            mine &= (nearest >= start) & (nearest - start < size)
            columns[n] = columns[n] - start
    indices, params = lax.stack(columns, axis=mine.ndim), params | {"indices_are_sorted": False}
    if updates:
        return eqn.primitive.bind(operand, indices, *updates, **params | {"mode": FILL_OR_DROP})
    found = eqn.primitive.bind(operand, indices, **params)
    listing = [axis for axis in range(found.ndim) if axis not in window_dims]
    nothing = lax.full_like(found, 0)
    # Adding -0.0 changes no float, where adding 0.0 would change -0.0.
    nothing = lax.neg(nothing) if typeof(found).kind in "fc" else nothing
    return lax.select(lax.broadcast_in_dim(mine, found.shape, listing), found, nothing)
