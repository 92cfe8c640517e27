"""The loops of a tiled product, round the register tile that `helpers.py` makes."""

from collections.abc import Callable, Sequence

from cotan._backends.cpu.ir import TYPES, Function
from cotan._compiler import elements
from cotan._compiler.kernel import Product
from cotan._compiler.schedule import ProductTiles


def _walk(f: Function, position: str, axes: Sequence[tuple[int, ...]], which: int = 1) -> str:
    """The offset of a row-major position, given each axis as a size and strides."""
    total = "0"
    for coordinate, axis in zip(f.unravel(position, [axis[0] for axis in axes]), axes):
        total = f.add(total, f.mul(coordinate, axis[which]))
    return total


class _Product:
    def __init__(self, f: Function, product: Product, tiles: ProductTiles, vector_bytes: int, helper: Callable) -> None:
        self.f, self.product, self.tiles, self.helper = f, product, tiles, helper
        self.scalar, self.lanes = TYPES[product.dtype], vector_bytes // elements.BYTES[product.dtype]
        self.batches, self.rows, self.columns, self.terms = product.sizes
        self.panels, self.chunks = -(-self.columns // tiles.width), -(-self.rows // tiles.chunk)
        self.packed = f.offset(
            "%scratch", tiles.scratch - tiles.packs * tiles.depth * tiles.width * elements.BYTES[product.dtype]
        )

    def _fill_offsets(self, first: str | int, depth: str | int) -> None:
        f = self.f
        with f.loop(0, depth) as k:
            f.store(
                _walk(f, f.add(first, k.value), self.product.summed), "i64", 1, f.offset("%scratch", k.value, "i64")
            )

    def _pack(self, right: str, depth: str | int, present: str | int) -> None:
        f, width = self.f, self.tiles.width
        mask = None if present == width else f.first_lanes(present, width)
        with f.loop(0, depth) as k:
            row = f.load(
                self.scalar, width, f.offset(right, f.mul(k.value, self.product.right_stride), self.scalar), mask
            )
            f.store(row, self.scalar, width, f.offset(self.packed, f.mul(k.value, width), self.scalar))

    def _register_tile(self, columns: int) -> str:
        edge = "edge" if columns % self.lanes else "whole"
        return "@" + self.helper(
            f"product_{self.product.dtype}_{self.tiles.height}_{-(-columns // self.lanes)}_{self.lanes}_{edge}"
        )

    def _run_rows(
        self, chunk: str, function: str, left: str, right: str, depth: str | int, out: str, adds: str
    ) -> None:
        f, tiles, scalar = self.f, self.tiles, self.scalar
        starts, first = f.alloca("ptr", tiles.height), f.mul(chunk, tiles.chunk)
        stride = tiles.width if tiles.packs else self.product.right_stride
        with f.loop(first, f.least(f.add(first, tiles.chunk), self.rows), tiles.height) as row:
            # Rows past the end repeat the last one, and are not stored.
            with f.loop(0, tiles.height) as n:
                offset = _walk(f, f.least(f.add(row.value, n.value), self.rows - 1), self.product.rows)
                f.do(f"store ptr {f.offset(left, offset, scalar)}, ptr {f.offset(starts, n.value, 'ptr')}")
            target = f.offset(out, f.mul(row.value, self.columns), scalar)
            count = f.least(f(f"sub i64 {self.rows}, {row.value}"), tiles.height)
            f.do(
                f"call void {function}(ptr {starts}, ptr %scratch, i64 {depth}, ptr {right}, i64 {stride}, "
                f"ptr {target}, i64 {self.columns}, i64 {count}, i64 {self.columns % self.lanes}, i1 {adds})"
            )

    def emit(self, out: str, operands: Sequence[str], moves: Sequence[str], start: str, end: str) -> None:
        f, product, tiles, scalar = self.f, self.product, self.tiles, self.scalar
        offsets = [
            f.add(fixed, f.load("i64", 1, move)) for fixed, move in zip(product.offsets, moves)
        ] or product.offsets
        one_block = tiles.depth == self.terms
        if one_block:
            self._fill_offsets(0, self.terms)
        with f.loop(start, end) as unit:
            batch, chunk, panel = f.unravel(unit.value, (self.batches, self.chunks, self.panels))
            column = f.mul(panel, tiles.width)
            left = f.offset(operands[0], f.add(offsets[0], _walk(f, batch, product.batch, 1)), scalar)
            right = f.offset(operands[1], f.add(f.add(offsets[1], column), _walk(f, batch, product.batch, 2)), scalar)
            target = f.offset(out, f.add(f.mul(batch, self.rows * self.columns), column), scalar)
            last = self.columns - (self.panels - 1) * tiles.width
            function, present = self._register_tile(last), last
            if self.panels > 1 and last != tiles.width:
                is_last = f(f"icmp eq i64 {panel}, {self.panels - 1}")
                function = f(f"select i1 {is_last}, ptr {function}, ptr {self._register_tile(tiles.width)}")
                present = f(f"select i1 {is_last}, i64 {last}, i64 {tiles.width}")
            with f.loop(0, self.terms, tiles.depth) as block:
                depth = self.terms if one_block else f.least(f(f"sub i64 {self.terms}, {block.value}"), tiles.depth)
                if not one_block:
                    self._fill_offsets(block.value, depth)
                rows = f.offset(right, f.mul(block.value, product.right_stride), scalar)
                if tiles.packs:
                    self._pack(rows, depth, present)
                adds = "true" if product.adds else f(f"icmp ne i64 {block.value}, 0")
                self._run_rows(chunk, function, left, self.packed if tiles.packs else rows, depth, target, adds)


def share(f: Function, count: int, tasks: int) -> tuple[str, str]:
    """The part of `range(count)` that belongs to task number `%task`."""
    start, end = (f(f"udiv i64 {f.mul(task, count)}, {tasks}") for task in ("%task", f.add("%task", 1)))
    return start, end


def emit_product(
    f: Function, product: Product, tiles: ProductTiles, pointers: Sequence[str], vector_bytes: int, helper: Callable
) -> None:
    """The body of a task function, which has `%task` and `%scratch`."""
    emitter = _Product(f, product, tiles, vector_bytes, helper)
    units = emitter.batches * emitter.chunks * emitter.panels
    emitter.emit(pointers[0], pointers[1:3], pointers[3:], *share(f, units, tiles.tasks))
