"""A direct sparse solver: renumber the unknowns so that the entries lie near the diagonal, and factorise that band."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan import lax
from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._transforms.jit import jit
from cotan.interpreters import batching
from cotan.lax._builtin import Builtin
from cotan.lax._checks import raise_if
from cotan.lax._dynamic import read_element, write_element
from cotan.lax.linalg._lapack import INT, Output, Updated, lapack

MAX_TRACED_BAND = 1 << 28  # elements set aside for a band whose width is known only when the program runs


def _breadth_first(neighbours: Array, starts: Array, seeds: Array) -> Array:
    """The nodes in breadth-first order. Each component starts from the first of its nodes among `seeds`."""

    def enqueue(node: Array, found: Any) -> Any:
        queue, seen, end = found
        # Writing past the end of the queue is harmless, so there is no branch.
        return write_element(queue, end, node), write_element(seen, node, one), end + 1 - read_element(seen, node)

    def visit(head: Array, walk: Any) -> Any:
        def seed(walk: Any) -> Any:
            return enqueue(read_element(seeds, walk[1]), walk[0]), walk[1] + 1

        found, used = lax.while_loop(lambda walk: walk[0][2] == head, seed, walk)
        node = read_element(found[0], head)
        span = read_element(starts, node), read_element(starts, node + 1)
        return lax.fori_loop(*span, lambda i, found: enqueue(read_element(neighbours, i), found), found), used

    zero, one, blank = jnp.zeros((), INT), jnp.ones((), INT), jnp.zeros(seeds.size + 1, INT)
    return lax.fori_loop(zero, zero + seeds.size, visit, ((blank, blank, zero), zero))[0][0][:-1]


@functools.partial(jit, static_argnums=(2, 3))
def renumbering(rows: Array, cols: Array, n: int, reorder: bool) -> tuple[Array, Array]:
    """A new number for each unknown, and the half-width of the band that results (Cuthill and McKee, 1969)."""

    def width(numbers: Array) -> Array:
        return jnp.abs(numbers[rows] - numbers[cols]).max(initial=0)

    natural = jnp.arange(n, dtype=INT)
    if not reorder or not rows.size:
        return natural, width(natural)
    sources, neighbours = lax.sort((jnp.concatenate([rows, cols]), jnp.concatenate([cols, rows])))
    starts = jnp.searchsorted(sources, jnp.arange(n + 1, dtype=INT)).astype(INT)
    # The first search ends at the edge of each component, which is the best place to start the second.
    order = _breadth_first(neighbours, starts, _breadth_first(neighbours, starts, natural)[::-1])
    numbers = natural.at[order].set(natural)
    return jnp.where(width(numbers) < width(natural), numbers, natural), jnp.minimum(width(numbers), width(natural))


def possible_widths(n: int) -> tuple[int, ...]:
    widths = sorted({min(1 << power, n - 1) for power in range(n.bit_length() + 1)})
    return tuple(width for width in widths if width <= 1 or n * (3 * width + 1) <= MAX_TRACED_BAND)


def _solve(width: int, data: Array, rows: Array, cols: Array, b: Array) -> Array:
    n, height = b.size, 3 * width + 1
    band = jnp.zeros((n, height), b.dtype).at[cols, 2 * width + rows - cols].add(data)
    arguments = n, width, width, 1, Updated(band), height, Output((n,), INT), Updated(b), n
    _, _, x, info = lapack("gbsv", b.dtype, *arguments)
    return jnp.where(info == 0, x, np.nan)


def _too_wide(needed: np.ndarray) -> Exception:
    return ValueError(
        f"spsolve needs a band of half-width {needed}, which is over its limit of {MAX_TRACED_BAND} elements for "
        "traced indices. Close over `indices` and `indptr`, or use an iterative method such as gmres."
    )


class BandSolve(Builtin):
    """Solve a system in coordinate form, in the first of `widths` that is no less than the half-width `needed`."""

    def expand(self, data: Any, rows: Any, cols: Any, b: Any, needed: Any, *, widths: tuple[int, ...]) -> Any:
        if widths[-1] < b.size - 1:
            raise_if(needed > widths[-1], _too_wide, needed)
        if len(widths) == 1:
            return _solve(widths[0], data, rows, cols, b)
        branches = [functools.partial(_solve, width) for width in widths]
        return lax.switch((jnp.array(widths) < needed).sum(), branches, data, rows, cols, b)

    def batch(self, args: Sequence[Any], dims: Sequence[Any], **params: Any) -> tuple[Any, int]:
        size = batching.batch_size(args, dims)
        stacked = [batching.bdim_at_front(x, dim, size) for x, dim in zip(args, dims)]
        return lax.map(lambda one: self.expand(*one, **params), stacked), 0


band_solve_p = BandSolve("spsolve")
