"""Collectives that are written on the others: a product, paired sends and receives, and the ragged exchange."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan import lax
from cotan._core import dtypes
from cotan._core.array import Array, scalar_like, to_array, typeof
from cotan._core.source import with_user_line
from cotan._core.tree import register_pytree_node, tree_map
from cotan._core.typing import PyTree
from cotan.lax._builtin import Builtin
from cotan.lax._collective_functions import all_gather, all_to_all, ppermute, psum
from cotan.lax._gather import take_rows

__all__ = ["pdot", "precv", "psend", "ragged_all_to_all", "ragged_all_to_all_p"]


def pdot(x: Any, y: Any, axis_name: Any) -> Array:
    """The sum of `x * y` over a named axis."""
    return psum(to_array(x) * y, axis_name)


class _Sent:
    """The token of a `psend`, which holds the message until it is received."""

    def __init__(self, route: Any, message: PyTree) -> None:
        self.route, self.message = route, message


register_pytree_node(_Sent, lambda x: ((x.message,), x.route), lambda route, parts: _Sent(route, *parts))


def psend(x: PyTree, axis_name: Any, perm: Sequence[tuple[int, int]]) -> Any:
    """Send along the (sender, receiver) pairs of `perm`. Gives the token that the matching `precv` takes."""
    return _Sent((axis_name, frozenset(map(tuple, perm))), ppermute(x, axis_name, perm))


def precv(token: Any, out_shape: PyTree, axis_name: Any, perm: Sequence[tuple[int, int]]) -> PyTree:
    """What the `psend` that made `token` sent here, or zeros if nothing was."""
    if not isinstance(token, _Sent) or token.route != (axis_name, frozenset(map(tuple, perm))):
        raise ValueError(with_user_line("precv needs the token of a psend with the same axis_name and perm."))

    def checked(x: Any, wanted: Any) -> Any:
        if (x.shape, x.dtype) != (tuple(wanted.shape), wanted.dtype):
            raise TypeError(with_user_line(f"precv expects {wanted}, but psend sent {typeof(x)}."))
        return x

    return tree_map(checked, token.message, out_shape)


class RaggedAllToAll(Builtin):
    """It is never recorded: binding it binds the dense collectives that it is made of."""

    def bind(self, *args: Any, **params: Any) -> Any:
        return self.expand(*map(to_array, args), **params)

    def expand(self, operand: Array, output: Array, *tables: Array, axis_name: Any, axis_index_groups: Any) -> Array:
        if operand.dtype != output.dtype or not operand.ndim or operand.shape[1:] != output.shape[1:]:
            problem = (
                f"ragged_all_to_all needs an operand and an output of like rows, got {operand.aval}, {output.aval}."
            )
            raise ValueError(with_user_line(problem))
        if any(x.aval.kind not in "iu" or x.ndim != 1 or x.shape != tables[0].shape for x in tables):
            raise ValueError(
                with_user_line("ragged_all_to_all needs offsets and sizes as integer vectors of one length.")
            )
        reads, _, writes, sizes = (lax.convert_element_type(x, dtypes.int32) for x in tables)
        reads, writes = all_to_all((reads, writes), axis_name, 0, 0, axis_index_groups=axis_index_groups, tiled=True)
        offered = all_gather(operand, axis_name, axis_index_groups=axis_index_groups, tiled=True)
        if not (operand.size and output.size and sizes.size):
            return output
        # For each slice, and each row of the output, which row of the slice lands there.
        within = lax.broadcasted_iota(dtypes.int32, (len(sizes), len(output)), 1) - writes[:, None]
        lands = (within >= 0) & (within < sizes[:, None])
        senders = np.arange(len(sizes), dtype=np.int32) // (len(sizes) * len(operand) // len(offered))
        sources = within + (reads + senders * len(operand))[:, None]
        rows = lax.reduce_max(lax.select(lands, sources, lax.full_like(sources, -1)), (0,))
        written = lax.broadcast_in_dim(lax.ge(rows, scalar_like(rows, 0)), output.shape, (0,))
        return lax.select(written, take_rows(offered, rows, mode="clip"), output)


ragged_all_to_all_p = RaggedAllToAll("ragged_all_to_all")


def ragged_all_to_all(
    operand: Any,
    output: Any,
    input_offsets: Any,
    send_sizes: Any,
    output_offsets: Any,
    recv_sizes: Any,
    *,
    axis_name: Any,
    axis_index_groups: Any = None,
) -> Array:
    """`output`, overwritten with the slices of rows that the members of a named axis send to this one.

    Each member sends equally many slices to each, in order: slice `i` has `send_sizes[i]` rows from `input_offsets[i]`
    of its `operand`, and lands at `output_offsets[i]`. `recv_sizes` has the sizes of those that arrive.
    """
    tables = input_offsets, send_sizes, output_offsets, recv_sizes
    return ragged_all_to_all_p.bind(operand, output, *tables, axis_name=axis_name, axis_index_groups=axis_index_groups)
