"""The loops of a tiled product, round the register tile that `helpers.py` makes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from cotan._backends.cpu.ir import TYPES, Function
from cotan._compiler import elements, sizes
from cotan._compiler.kernel import Product
from cotan._compiler.product_tiles import LEFT_TILES, ProductTiles


def _walk(f: Function, position: str, axes: Sequence[tuple[int, ...]], which: int = 1) -> str:
    """The offset of a row-major position, given each axis as a size and strides."""
    total = "0"
    for coordinate, axis in zip(f.unravel(position, [axis[0] for axis in axes]), axes):
        total = f.add(total, f.mul(coordinate, axis[which]))
    return total


class _Product:
    def __init__(self, f: Function, product: Product, tiles: ProductTiles, vector_bytes: int, helper: Callable) -> None:
        self.f, self.product, self.tiles, self.helper = f, product, tiles, helper
        self.scalar, self.itemsize = TYPES[product.dtype], elements.BYTES[product.dtype]
        self.lanes = vector_bytes // self.itemsize
        batches, self.rows, self.columns, self.terms = product.sizes
        self.units = batches, sizes.parts(self.rows, tiles.chunk), sizes.parts(self.columns, tiles.block)

    def _count(self, start: str, total: int, most: int) -> str | int:
        """How many of `total` things are in the part that begins at `start`."""
        if total % most == 0:
            return most
        return total if sizes.are_known(total) and total < most else self.f.least(self.f.sub(total, start), most)

    def _fill_offsets(self, axes: Sequence[tuple[int, int]], first: str | int, depth: str | int) -> None:
        f = self.f
        with f.loop(0, depth) as k:
            f.store(_walk(f, f.add(first, k.value), axes), "i64", 1, f.offset("%scratch", k.value, "i64"))

    def _pack(self, source: str, stride: int, depth: str | int, columns: str | int, width: int, place: int) -> str:
        name, packed = self.helper(f"pack_{8 * self.itemsize}_{width}"), self.f.offset("%scratch", place)
        self.f.do(
            f"call void @{name}(ptr {source}, i64 {self.f.integer(stride)}, i64 {depth}, i64 {columns}, ptr {packed})"
        )
        return packed

    def _tile_row(self, starts: str, depth: Any, right: str, out: str, rows: Any, columns: Any, adds: str) -> None:
        """The tiles of some rows, across one block of columns."""
        f, tiles, lanes = self.f, self.tiles, self.lanes
        stride, apart = self.product.right_stride, str(tiles.width)
        if tiles.packs_right or self.product.panel:
            stride, apart = tiles.width, f.mul(depth if tiles.packs_right else self.terms, tiles.width)

        def run(vectors: int, last: str | int, first: str | int, panels: str | int) -> None:
            """Tiles of some vectors, the last of which has `last` lanes."""
            edge, terms = "whole" if last == lanes else "edge", "paired" if self.product.paired else "single"
            name = self.helper(f"product_{self.product.dtype}_{terms}_{tiles.height}_{vectors}_{lanes}_{edge}")
            source = f.offset(right, f(f"mul i64 {first}, {apart}"), self.scalar)
            target = f.offset(out, f.mul(first, tiles.width), self.scalar)
            f.do(
                f"call void @{name}(ptr {starts}, ptr %scratch, i64 {depth}, ptr {source}, i64 {f.integer(stride)}, "
                f"i64 {panels}, i64 {apart}, ptr {target}, i64 {f.integer(self.columns)}, i64 {rows}, i64 {last}, "
                f"i1 {adds})"
            )

        whole = columns // tiles.width if isinstance(columns, int) else f(f"udiv i64 {columns}, {tiles.width}")
        rest, left_over = self.columns % tiles.width, f.sub(columns, f.mul(whole, tiles.width))
        if rest != self.columns:
            with f.when(f(f"icmp ne i64 {whole}, 0")):
                run(tiles.width // lanes, lanes, 0, whole)
        if not sizes.are_known(rest):
            for vectors in range(1, tiles.width // lanes + 1):
                last = f.sub(left_over, (vectors - 1) * lanes)
                with f.when(f(f"icmp ult i64 {f.add(last, -1)}, {lanes}")):
                    run(vectors, last, whole, 1)
        elif rest:
            with f.when(f(f"icmp ne i64 {left_over}, 0")):
                run(-(-rest // lanes), (rest - 1) % lanes + 1, whole, 1)

    def _rows(self, chunk: str, left: str, depth: Any, right: str, out: str, columns: Any, adds: str) -> None:
        f, tiles, scalar, height = self.f, self.tiles, self.scalar, self.tiles.height
        starts, first = f.alloca("ptr", height), f.mul(chunk, tiles.chunk)
        end, packed = f.add(first, self._count(first, self.rows, tiles.chunk)), f.offset("%scratch", tiles.left_at)
        with f.loop(first, end, height) as row:
            if tiles.packs_left:
                within = f(f"urem i64 {f(f'sub i64 {row.value}, {first}')}, {LEFT_TILES * height}")
                with f.when(f(f"icmp eq i64 {within}, 0")):
                    count = f.least(f(f"sub i64 {end}, {row.value}"), LEFT_TILES * height)
                    self._pack(
                        f.offset(left, row.value, scalar),
                        self.product.summed[0][1],
                        depth,
                        count,
                        height,
                        tiles.left_at,
                    )
            with f.loop(0, height) as n:
                if tiles.packs_left:
                    start = f.offset(packed, f.add(f(f"mul i64 {within}, {depth}"), n.value), scalar)
                else:
                    # Rows past the end repeat the last one, and are not stored.
                    existing = f.least(f.add(row.value, n.value), self.rows - 1)
                    start = f.offset(left, _walk(f, existing, self.product.rows), scalar)
                f.do(f"store ptr {start}, ptr {f.offset(starts, n.value, 'ptr')}")
            target = f.offset(out, f.mul(row.value, self.columns), scalar)
            self._tile_row(starts, depth, right, target, self._count(row.value, self.rows, height), columns, adds)

    def emit(self, out: str, operands: Sequence[str], moves: Sequence[str], start: str, end: str) -> None:
        f, product, tiles, scalar = self.f, self.product, self.tiles, self.scalar
        offsets = [
            f.add(fixed, f.load("i64", 1, move)) for fixed, move in zip(product.offsets, moves)
        ] or product.offsets
        evenly = len(product.summed) == 1  # in which case one table of offsets serves every run of terms
        f.is_hot = tiles.depth * tiles.block < 2048 * len(product.rows) or (not evenly and tiles.depth != self.terms)
        if evenly or tiles.depth == self.terms:
            self._fill_offsets([(tiles.depth, tiles.height)] if tiles.packs_left else product.summed, 0, tiles.depth)
        with f.loop(start, end) as unit:
            batch, chunk, block = f.unravel(unit.value, self.units)
            column = f.mul(block, tiles.block)
            columns = self._count(column, self.columns, tiles.block)
            left = f.offset(operands[0], f.add(offsets[0], _walk(f, batch, product.batch, 1)), scalar)
            across = f.mul(column, self.terms if product.panel else 1)
            right = f.offset(operands[1], f.add(f.add(offsets[1], across), _walk(f, batch, product.batch, 2)), scalar)
            target = f.offset(out, f.add(f.mul(batch, self.rows * self.columns), column), scalar)
            with f.loop(0, self.terms, tiles.depth) as term:
                depth = self._count(term.value, self.terms, tiles.depth)
                if evenly:
                    left = f.offset(left, f.mul(term.value, product.summed[0][1]), scalar)
                elif tiles.depth != self.terms:
                    self._fill_offsets(product.summed, term.value, depth)
                right = f.offset(right, f.mul(term.value, product.right_stride), scalar)
                if tiles.packs_right:
                    right = self._pack(right, product.right_stride, depth, columns, tiles.width, tiles.right_at)
                adds = "true" if product.adds else f(f"icmp ne i64 {term.value}, 0")
                self._rows(chunk, left, depth, right, target, columns, adds)


def share(f: Function, count: int, tasks: int) -> tuple[str, str]:
    """The part of `range(count)` that belongs to task number `%task`."""
    start, end = (f(f"udiv i64 {f.mul(task, count)}, {f.integer(tasks)}") for task in ("%task", f.add("%task", 1)))
    return start, end


def emit_product(
    f: Function, product: Product, tiles: ProductTiles, pointers: Sequence[str], vector_bytes: int, helper: Callable
) -> None:
    """The body of a task function, which has `%task` and `%scratch`."""
    emitter = _Product(f, product, tiles, vector_bytes, helper)
    emitter.emit(pointers[0], pointers[1:3], pointers[3:], *share(f, math.prod(emitter.units), tiles.tasks))
