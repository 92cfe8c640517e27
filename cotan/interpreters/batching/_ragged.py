"""The types of ragged batches, whose examples have different sizes and are stored padded."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cotan._core import dtypes, hooks
from cotan._core.array import typeof
from cotan._core.avals import ShapedArray
from cotan._core.jaxpr import Var
from cotan._core.sizes import DynamicSize
from cotan._core.source import with_user_line
from cotan._core.tree import register_pytree_node


class RaggedAxis(NamedTuple):
    """Where a ragged batch lives in padded data: the batch axis, and sorted (axis, lengths) pairs."""

    stacked_axis: int
    ragged_axes: tuple[tuple[int, Any], ...]

    @property
    def size(self) -> int:
        """The number of examples."""
        return len(self.ragged_axes[0][1])

    def move_stacked_axis(self, dst: int) -> "RaggedAxis":
        """The description of the same data after its batch axis has been moved to `dst`."""
        within_example = [(axis - (axis > self.stacked_axis), lengths) for axis, lengths in self.ragged_axes]
        return RaggedAxis(dst, tuple((axis + (axis >= dst), lengths) for axis, lengths in within_example))


class _Unknown(DynamicSize):
    """A size of which nothing is known, such as the number of elements in an example of a `Jumble`."""

    def __mul__(self, other: Any) -> "_Unknown":
        return _Unknown()

    __rmul__ = __mul__


class IndexedAxisSize(_Unknown):
    """The size `lengths[idx]`."""

    def __init__(self, idx: Any, lengths: Any) -> None:
        self.idx, self.lengths = idx, lengths

    def __eq__(self, other: object) -> bool:
        return type(other) is IndexedAxisSize and self.idx is other.idx and self.lengths is other.lengths

    def __hash__(self) -> int:
        return hash((id(self.idx), id(self.lengths)))

    def __repr__(self) -> str:
        return f"{self.lengths!r}[i]"


class JumbleTy(NamedTuple):
    """`length` elements of type `elt_ty`, whose shape may hold `IndexedAxisSize(binder, lengths)`."""

    binder: Any
    length: int
    elt_ty: Any

    def __repr__(self) -> str:
        return f"i:{self.length} => {self.elt_ty.str_short()}"


class Jumble:
    """A ragged batch. `data` has the batch axis first, and each ragged axis padded with unspecified values."""

    def __init__(self, aval: JumbleTy, data: Any) -> None:
        self.aval, self.data = aval, data

    def __repr__(self) -> str:
        return f"Jumble(aval={self.aval!r}, data={self.data!r})"


class JumbleAxis:
    """The class of `jumble_axis`, which stands for the batch axis of a `Jumble` in `in_axes` and `out_axes`."""

    def __repr__(self) -> str:
        return "jumble_axis"


jumble_axis = JumbleAxis()


def make_jumble(length: int, sizes: Sequence[Any], dtype: Any, data: Any) -> Jumble:
    """A `Jumble` whose elements have, for each axis, an integer size or an array of lengths."""
    binder = Var(ShapedArray((), dtypes.int32))
    shape: Any = tuple(size if type(size) is int else IndexedAxisSize(binder, size) for size in sizes)
    return Jumble(JumbleTy(binder, length, ShapedArray(shape, dtype)), data)


def _flatten_jumble(jumble: Jumble) -> tuple[Any, Any]:
    # Lengths that several axes share are one leaf, so that they are still shared after `jit` has traced them.
    shape = jumble.aval.elt_ty.shape
    shared = {id(size.lengths): size.lengths for size in shape if type(size) is IndexedAxisSize}
    layout = tuple(size if type(size) is int else (list(shared).index(id(size.lengths)),) for size in shape)
    return (*shared.values(), jumble.data), (jumble.aval.length, layout, jumble.aval.elt_ty.dtype)


def _unflatten_jumble(static: Any, children: Sequence[Any]) -> Jumble:
    (length, layout, dtype), data = static, children[-1]
    binder = Var(ShapedArray((), dtypes.int32))
    shape: Any = tuple(size if type(size) is int else IndexedAxisSize(binder, children[size[0]]) for size in layout)
    return Jumble(JumbleTy(binder, length, ShapedArray(shape, getattr(data, "dtype", dtype))), data)


register_pytree_node(Jumble, _flatten_jumble, _unflatten_jumble)


def jumble_dim(jumble: Jumble, spec: Any) -> RaggedAxis | int:
    """Where the batch lives in a `Jumble`'s data, after checking the data against the type."""
    if type(spec) is not JumbleAxis:
        raise TypeError(with_user_line(f"A Jumble input needs batching.jumble_axis in in_axes, but got {spec!r}."))
    shape: Any = (jumble.aval.length, *jumble.aval.elt_ty.shape)
    found = typeof(jumble.data).shape
    ragged = tuple((axis, size.lengths) for axis, size in enumerate(shape) if type(size) is IndexedAxisSize)
    padded = [size if type(size) is int else getattr(typeof(size.lengths).dtype, "bound", None) for size in shape]
    fits = len(found) == len(shape) and all(wanted in (None, size) for wanted, size in zip(padded, found))
    if not fits or any(typeof(lengths).shape != found[:1] for _, lengths in ragged):
        raise ValueError(
            with_user_line(
                f"A Jumble of type {jumble.aval} cannot hold data of shape {found}. The data needs the batch axis "
                "first and each ragged axis padded to its bound, and there must be one length for each example."
            )
        )
    return RaggedAxis(0, ragged) if ragged else 0


def element_type(dim: RaggedAxis, aval: ShapedArray) -> ShapedArray:
    """The type of one example of padded data."""
    lengths = dict(dim.ragged_axes)
    shape: Any = [IndexedAxisSize(None, lengths[i]) if i in lengths else size for i, size in enumerate(aval.shape)]
    return aval.update(shape=(*shape[: dim.stacked_axis], *shape[dim.stacked_axis + 1 :]))


def fill_padding(x: Any, dim: RaggedAxis, identity: Callable[[Any], Any]) -> Any:
    """Padded data with `identity(dtype)` in all of its padding."""
    shape = typeof(x).shape
    for axis, lengths in dim.ragged_axes:
        x = hooks.fill_beyond(x, axis, hooks.broadcast_in_dim(lengths, shape, (dim.stacked_axis,)), identity)
    return x
