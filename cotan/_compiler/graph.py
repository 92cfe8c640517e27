"""The compiler's graph: a few kinds of node, built so that equal nodes are shared and invariant ones leave loops.

Arrays are row-major. Besides the elementwise operations, whose arguments are scalars or of their size, there are:

- `const` (one value, as bits), `size` (a symbolic one's value), `iota` (each element's position), `empty`, `data` (a
  constant array) and `input`.
- `view(source, *starts)` reads through a `Layout`; `update(target, values, mask, *starts)` writes through one.
- `pad(source, fill)`, `reduce(source)`, `dot(left, right)`, and `copy(source)`, which has memory of its own.
- `loop(*initial)`, `cond(index, *initial)`, `host`, `foreign` and `barrier`, whose outputs are `result` nodes.
  The blocks of a loop or a branch see the carried values as `param` nodes.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from cotan._compiler import elements, ranges, sizes
from cotan._compiler import index as ix
from cotan._core.typing import Shape

IN_MEMORY = frozenset(("input", "data", "empty", "param", "result"))
COMPARISONS = frozenset(("eq", "ne", "lt", "le", "gt", "ge"))


class Layout(NamedTuple):
    """Element i is at `offset + i · strides`, plus `clamp(start, 0, limit) * stride` for each of `starts`."""

    strides: tuple[int, ...]
    offset: int = 0
    starts: tuple[tuple[int, int], ...] = ()  # (stride, limit)


class Update(NamedTuple):
    layout: Layout
    combine: str | None = None  # None overwrites
    piece: bool = False  # whether it writes where no earlier update of its chain has


class Control(NamedTuple):
    """A loop runs its one block `length` times or, if that is None, while its first carry is true."""

    blocks: tuple["Block", ...]
    length: int | None = None
    independent: bool = False  # whether the steps may run in any order


class Node:
    __slots__ = ("op", "args", "shape", "size", "dtype", "attr", "block", "id", "span", "origin")

    def __init__(self, op: str, args: tuple["Node", ...], shape: Shape, dtype: str, attr: Any, block: "Block") -> None:
        self.op, self.args, self.shape, self.dtype, self.attr, self.block = op, args, shape, dtype, attr, block
        self.size = math.prod(shape)
        self.id = 0
        self.origin: Any = None  # see `origins.py`
        self.span: Any = elements.LIMITS[dtype]  # see `ranges.py`; narrowed only for scalar integers and constants

    @property
    def nbytes(self) -> int:
        return self.size * elements.BYTES[self.dtype]

    def __repr__(self) -> str:
        return f"%{self.id}"


class Block:
    """The whole program, a loop's body or one branch."""

    def __init__(self, parent: "Block | None", is_loop: bool = False) -> None:
        self.parent, self.is_loop = parent, is_loop
        self.depth: int = 0 if parent is None else parent.depth + 1
        # Work may leave a loop, but not a branch, which may be there to avoid it.
        self.outermost: Block = parent.outermost if parent is not None and is_loop else self
        self.repeats: bool = is_loop or (parent is not None and parent.repeats)
        self.params: list[Node] = []
        self.counter: Node | None = None
        self.results: list[Node] = []
        self.effects: list[Node] = []
        self.owner: Any = None
        self.open = True


def is_reshape(node: Node) -> bool:
    """Whether a node is a view of all of its source, in order."""
    if node.op != "view" or len(node.args) > 1 or node.size != node.args[0].size:
        return False
    return node.attr.offset == 0 and ix.merge_axes(node.shape, node.attr.strides)[1] in ([1], [])


def base(node: Node) -> Node:
    """The node whose memory would hold this one's elements."""
    return node.args[0] if is_reshape(node) else node


def strides_of(node: Node) -> tuple[int, ...]:
    """A view's strides in its source, or those of any other node in its own memory."""
    return node.attr.strides if node.op == "view" else ix.row_major(node.shape)


def has_array_starts(node: Node) -> bool:
    """Whether a view is a gather, or an update a scatter."""
    return any(start.shape for start in node.args[1 if node.op == "view" else 3 :])


def is_transposing(node: Node) -> bool:
    """Whether reading a view in order would take one element from each of many cache lines."""
    if node.op != "view" or node.size < 256 or has_array_starts(node):
        return False
    shape, strides = ix.merge_axes(node.shape, node.attr.strides)
    return abs(strides[-1]) > 4 and shape[-1] > 4 and any(n > 4 and step == 1 for n, step in zip(shape, strides))


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


class Graph:
    def __init__(self) -> None:
        self.main = self.block = Block(None)
        self.nodes: list[Node] = []
        self.origin: Any = None  # of the nodes that are being made
        self._shared: dict[Any, Node] = {}
        self.variables: list[str] = []  # that the inputs' symbolic sizes are in terms of
        self.conditions: dict[tuple[Any, Any], None] = {}  # see `require`

    def require(self, least: Any, most: Any) -> None:
        """Leave the code invalid for sizes at which `least > most`."""
        if not sizes.at_most(least, most):
            self.conditions[least, most] = None

    def fresh(self, op: str, args: Iterable[Node], shape: Shape, dtype: str, attr: Any = None) -> Node:
        """A node that is not shared, and stays in the current block."""
        node = Node(op, tuple(args), shape, dtype, attr, self.block)
        if type(node.size) is sizes.Size:
            self.require(node.size, sizes.MAX_VALUE)
            for extent in shape:
                self.require(1, extent)  # a loop runs at least once
        elif node.size > sizes.MAX_VALUE:
            raise MemoryError(f"An array of shape {shape} is too large to compile; the limit is 2**48 elements.")
        node.id, node.origin = len(self.nodes), self.origin
        self.nodes.append(node)
        return node

    def node(self, op: str, args: tuple[Node, ...], shape: Shape, dtype: str, attr: Any = None) -> Node:
        if 0 in shape:
            op, args, attr = "const", (), 0
        key = (op, args, shape, dtype, attr)
        node = self._shared.get(key)
        if node is None or not node.block.open:
            node = self._shared[key] = self.fresh(*key)
            block = self.block.outermost if args else self.main
            for arg in args:
                if arg.block.depth > block.depth:
                    block = arg.block
            node.block = block
            if dtype[0] != "f" and (not shape or op == "const"):
                node.span = ranges.span_of(op, [arg.span for arg in args], dtype, attr)
        return node

    def enter(self, is_loop: bool) -> Block:
        self.block = Block(self.block, is_loop)
        return self.block

    def leave(self, results: Iterable[Node]) -> None:
        block = self.block
        block.results = [self.in_memory(x, shared=False) for x in results]
        block.open = False
        self.block = block.parent or block

    def bits(self, bits: int, dtype: str, shape: Shape = ()) -> Node:
        return self.node("const", (), shape, dtype, bits)

    def const(self, value: Any, dtype: str, shape: Shape = ()) -> Node:
        if type(value) is sizes.Size:
            self.require(-sizes.MAX_VALUE, value)
            self.require(value, sizes.MAX_VALUE)
            return self.broadcast(self.convert(self.node("size", (), (), "i64", value), dtype), shape)
        return self.bits(elements.to_bits(value, dtype), dtype, shape)

    def in_memory(self, x: Node, shared: bool = True) -> Node:
        """`x` in a form that can be stored: views and constants are never stored themselves."""
        if base(x).op not in ("view", "const", "iota"):
            return x
        return (self.node if shared else self.fresh)("copy", (x,), x.shape, x.dtype)

    def owned(self, x: Node) -> Node:
        """A copy that may be overwritten. Planning drops the copying when nothing else needs the original."""
        return self.fresh("copy", (x,), x.shape, x.dtype, "owned")

    def _normalised(self, shape: Shape, layout: Layout, starts: Sequence[Node]) -> tuple[Layout, tuple[Node, ...]]:
        for _, limit in layout.starts:
            self.require(0, limit)
        return _normalised(shape, layout, starts)

    def view(self, x: Node, shape: Shape, layout: Layout, starts: Sequence[Node] = ()) -> Node:
        if x.op == "const" or 0 in shape:
            return self.bits(x.attr if x.op == "const" else 0, x.dtype, shape)
        layout, starts = self._normalised(shape, layout, starts)
        while x.op == "view" and not has_array_starts(x) and (composed := _compose(x, shape, layout)) is not None:
            layout, starts, x = composed, (*starts, *x.args[1:]), x.args[0]
        if x.op == "update" and x.size <= 16 and math.prod(shape) == 1 and not starts:
            if (piece := _piece_at(x, layout.offset)) is not None:
                return self.reshape(piece, shape)
        if shape == x.shape and layout == _normalised(shape, Layout(ix.row_major(shape)), ())[0]:
            return x
        return self.node("view", (x, *starts), shape, x.dtype, layout)

    def reshape(self, x: Node, shape: Shape) -> Node:
        return x if shape == x.shape else self.view(x, shape, Layout(ix.row_major(shape)))

    def transpose(self, x: Node, order: Sequence[int]) -> Node:
        strides = ix.row_major(x.shape)
        return self.view(x, tuple(x.shape[axis] for axis in order), Layout(tuple(strides[axis] for axis in order)))

    def broadcast(self, x: Node, shape: Shape, axes: Sequence[int] | None = None) -> Node:
        """`x` repeated to `shape`. Its axes become `axes`, by default the leading ones."""
        strides = [0] * len(shape)
        for axis, size, stride in zip(axes or range(len(shape)), x.shape, ix.row_major(x.shape)):
            strides[axis] = stride if size > 1 else 0
        return self.view(x, shape, Layout(tuple(strides)))

    def update(
        self, target: Node, values: Node, how: Update, starts: Sequence[Node] = (), mask: Node | None = None
    ) -> Node:
        if not values.size or not target.size:
            return target
        layout, starts = self._normalised(values.shape, how.layout, starts)
        args = (self.owned(target), values, mask or self.const(1, "bool"), *starts)
        return self.fresh("update", args, target.shape, target.dtype, how._replace(layout=layout))

    def reduce(self, x: Node, axes: Sequence[int], combine: str) -> Node:
        shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
        if not x.size:
            return self.bits(elements.identity(combine, x.dtype), x.dtype, shape)
        if x.size == math.prod(shape):
            return self.reshape(x, shape)
        return self.node("reduce", (x,), shape, x.dtype, (combine, tuple(sorted(axes))))

    def convert(self, x: Node, dtype: str) -> Node:
        return x if x.dtype == dtype else self.apply("convert", x, dtype=dtype)

    def apply(self, op: str, *args: Node, dtype: str | None = None, attr: Any = None) -> Node:
        """An elementwise operation on scalars and arrays of one rank, whose axes of size 1 broadcast."""
        dtype = dtype or ("bool" if op in COMPARISONS else args[-1].dtype)
        # One value is a scalar whatever its rank, so that it has a span and is shared with its equals.
        if all(x.size == 1 for x in args) and (rank := max(len(x.shape) for x in args)):
            return self.reshape(
                self.apply(op, *[self.reshape(x, ()) for x in args], dtype=dtype, attr=attr), (1,) * rank
            )
        shapes = {x.shape for x in args if x.shape}
        if not shapes:
            if op in COMPARISONS and args[0].dtype[0] != "f":
                if (settled := ranges.compare(op, args[0].span, args[1].span)) is not None:
                    return self.const(settled, "bool")
            node = _shortcut(op, args) or self.node(op, args, (), dtype, attr)
            return self.const(node.span[0], dtype) if node.span[0] == node.span[1] else node
        shape = tuple(0 if 0 in axis else max(axis) for axis in zip(*shapes)) if len(shapes) > 1 else shapes.pop()
        args = tuple(x if x.shape in (shape, ()) else self.broadcast(x, shape) for x in args)
        if (same := _shortcut(op, args)) is not None:
            return same if same.shape == shape else self.broadcast(same, shape)
        arrays = [x for x in args if x.shape and x.op != "const"]
        if all(x.op == "view" and not has_array_starts(x) for x in arrays):
            # Along an axis that every argument repeats, compute once and repeat the result.
            small = tuple(size if any(x.attr.strides[axis] for x in arrays) else 1 for axis, size in enumerate(shape))
            if small != shape and 0 not in shape:
                layout = Layout(ix.row_major(shape))
                small = small if math.prod(small) > 1 else ()
                inner = [self.view(x, small, layout) if x.shape else x for x in args]
                return self.broadcast(self.apply(op, *inner, dtype=dtype, attr=attr), shape)
        if (turned := next(filter(is_transposing, arrays), None)) is not None:
            # Work in the order of memory and transpose the result, unless that only moves the trouble.
            order = sorted(range(len(shape)), key=lambda axis: -abs(turned.attr.strides[axis] or math.inf))
            inner = [self.transpose(x, order) if x.shape else x for x in args]
            if not any(map(is_transposing, inner)):
                return self.transpose(self.apply(op, *inner, dtype=dtype, attr=attr), inverse(order))
            args = tuple(self.in_memory(x) if is_transposing(x) else x for x in args)
        args = tuple(self.bits(x.attr, x.dtype) if x.op == "const" and arrays else x for x in args)
        return self.node(op, args, shape, dtype, attr)


def value_of(node: Node) -> Any:
    """A constant's value, or None for any other node."""
    return elements.from_bits(node.attr, node.dtype) if node.op == "const" else None


def _shortcut(op: str, args: tuple[Node, ...]) -> Node | None:
    """The argument that an operation would return unchanged, if there is one."""
    if op == "select":
        if args[0].op == "const":
            return args[1] if args[0].attr else args[2]
        return args[1] if args[1] is args[2] else None
    if op == "neg" and args[0].op == "neg" and args[0].args[0].shape == args[0].shape:
        return args[0].args[0]
    if op in ("add", "mul", "and", "or", "xor", "sub", "div"):
        dtype = args[0].dtype
        # Adding 0.0 is not nothing: it changes -0.0.
        neutral = elements.identity("mul" if op == "div" else op, dtype)
        neutral = elements.to_bits(-0.0, dtype) if op == "add" else neutral
        if args[1].op == "const" and args[1].attr == neutral:
            return args[0]
        if args[0].op == "const" and args[0].attr == neutral and op not in ("sub", "div"):
            return args[1]
    return None


def _piece_at(x: Node, position: int) -> Node | None:
    """The single value that a concatenation has at a position, if it was made of single values."""
    while x.op == "update" and x.attr.piece and x.args[1].size == 1:
        if x.attr.layout.offset == position:
            return x.args[1]
        x = x.args[0].args[0]
    return None


def _normalised(shape: Shape, layout: Layout, starts: Sequence[Node]) -> tuple[Layout, tuple[Node, ...]]:
    """The layout with constant starts in its offset, and no stride for an axis of size 1."""
    offset, kept = layout.offset, []
    for start, (stride, limit) in zip(starts, layout.starts, strict=True):
        if start.op == "const":
            offset += stride * sizes.smaller(max(value_of(start), 0), limit)
        elif limit and stride:
            kept.append((start, (stride, limit)))
    strides = tuple(stride if size > 1 else 0 for size, stride in zip(shape, layout.strides))
    return Layout(strides, offset, tuple(pair for _, pair in kept)), tuple(start for start, _ in kept)


def _compose(inner: Node, shape: Shape, outer: Layout) -> Layout | None:
    """One layout for a view of a view, if there is one."""
    axes = [ix.Atom(ix.AXIS, axis, 1, 0, size - 1) for axis, size in enumerate(shape)]
    starts = [ix.Atom(ix.VALUE, n, 0, 0, limit) for n, (_, limit) in enumerate(outer.starts)]
    factors = (*outer.strides, *(stride for stride, _ in outer.starts))
    position = ix.Index(tuple(term for term in zip(axes + starts, factors) if term[1]), outer.offset)
    try:
        position = ix.restride(position, inner.shape, inner.attr.strides, inner.attr.offset)
    except ix.FinerAxis:
        return None
    if any(atom.kind > ix.VALUE for atom, _ in position.terms):
        return None
    found = dict(position.terms)
    moved = tuple((found.get(atom, 0), atom.high) for atom in starts)
    return Layout(tuple(found.get(atom, 0) for atom in axes), position.offset, moved + inner.attr.starts)
