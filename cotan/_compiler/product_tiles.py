"""How a product is cut up for registers, caches and threads."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from cotan._compiler import elements, sizes
from cotan._compiler.kernel import Product
from cotan._compiler.schedule import MAX_TASKS, TASK_CYCLES, Machine
from cotan._compiler.sizes import parts

LEFT_TILES = 8  # how many register tiles' rows of the left operand are packed at a time


class ProductTiles(NamedTuple):
    """A unit of work is `chunk` rows by `block` columns, done `depth` terms at a time in tiles of `height` by `width`.

    An operand that is packed has those terms copied next to each other first. Only `depth` affects rounding, and it
    does not depend on the number of threads.
    """

    height: int
    width: int
    depth: int
    chunk: int
    block: int
    packs_left: bool
    packs_right: bool
    tasks: int
    cycles: float
    scratch: int  # bytes: a table of offsets, and from the following offsets, the packed operands
    left_at: int
    right_at: int


def _evened(total: int, most: int, multiple: int = 1) -> int:
    """The size of as few equal parts as possible, none much above `most`."""
    return multiple * parts(parts(total, parts(total, max(most, 1))), multiple)


@functools.lru_cache(maxsize=1024)
def _register_tile(rows: int, vectors: int, registers: int, widths: Sequence[int] = (4, 3, 2, 1)) -> tuple[int, int]:
    """Its rows and vectors. A small tile waits on loads and latency, and a large one wastes what is past the edge."""

    def cycles(tile: tuple[int, int]) -> float:
        height, across = tile
        whole, rest = divmod(vectors, across)
        each = [max(height * n, 8, height + n + 2) + 0.3 * (height + n) for n in (across, rest)]
        return parts(rows, height) * (whole * each[0] + bool(rest) * each[1])

    heights = [height for height in (8, 6, 4, 3, 2) if height < rows + 2]
    fitting = [(height, across) for height in heights for across in widths if (height + 1) * across < registers]
    # The usual tile is kept unless another is clearly better, since each kind has to be compiled.
    return min(
        fitting, key=lambda tile: cycles(tile) * (0.94 if tile == (6, registers // 8) else 1) + (tile[1] > vectors)
    )


def panel_width(dtype: str, rows: int, columns: int, machine: Machine) -> int:
    """The columns in a register tile."""
    lanes = machine.vector_bytes // elements.BYTES[dtype]
    return lanes * _register_tile(sizes.estimate(rows), parts(sizes.estimate(columns), lanes), machine.registers)[1]


@functools.lru_cache(maxsize=1024)
def tile_product(product: Product, machine: Machine) -> ProductTiles:
    batches, rows, columns, terms = map(sizes.estimate, product.sizes)
    rows = product.usual_rows or rows
    itemsize = elements.BYTES[product.dtype]
    lanes = machine.vector_bytes // itemsize
    widths = (product.panel // lanes,) if product.panel else (4, 3, 2, 1)
    height, across = _register_tile(rows, parts(columns, lanes), machine.registers, widths)
    # The widest vectors finish a tile so soon that more terms are needed to pay for loading and storing it.
    most_terms = 1024 if machine.vector_bytes == 64 and itemsize <= 4 else 512
    width, depth = across * lanes, _evened(terms, most_terms) if sizes.are_known(product.sizes[3]) else 384
    cycles = batches * rows * parts(columns, lanes) * (terms + 8) / 2
    work = math.prod(product.sizes) // (product.sizes[1] if product.usual_rows else 1)
    wanted = sizes.scaled(cycles / (2 * TASK_CYCLES), work)
    most_tasks = sizes.smaller(wanted, MAX_TASKS) if machine.threads > 1 else 1

    # A block of the right operand should fill about half of the second-level cache.
    block = _evened(columns, max(machine.vector_bytes * 8192 // (depth * itemsize), width), width)
    chunk = _evened(rows, 1024, height)
    while batches * parts(rows, chunk) * parts(columns, block) < min(sizes.estimate(most_tasks), 4 * machine.threads):
        # Halving the rows packs the right operand once more, and halving the columns reads the left once more.
        if chunk >= 4 * height and (chunk > 2 * block or block == width):
            chunk = height * parts(chunk, 2 * height)
        elif block > width:
            block = width * parts(block, 2 * width)
        else:
            break
    units = math.prod(map(parts, product.sizes, (1, chunk, block)))

    spread = terms * sizes.estimate(product.right_stride) * itemsize
    packs_right = abs(product.right_stride) > width and spread > (16 << 10 if chunk >= 6 * height else 1 << 20)
    by_columns = len(product.rows) == len(product.summed) == 1 and product.rows[0][1] == 1
    packs_left = by_columns and block > width and depth * product.summed[0][1] * itemsize > 32 << 10
    left_at = 64 * parts(depth, 8)
    right_at = left_at + packs_left * 64 * parts(LEFT_TILES * height * depth * itemsize, 64)
    scratch = right_at + packs_right * depth * block * itemsize
    tasks = sizes.larger(1, sizes.smaller(units, most_tasks))
    return ProductTiles(
        height, width, depth, chunk, block, packs_left, packs_right, tasks, cycles, scratch, left_at, right_at
    )
