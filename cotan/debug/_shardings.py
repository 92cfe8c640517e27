"""Showing which device holds which part of an array."""

import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from cotan._core.tree import tree_leaves
from cotan._core.typing import PyTree
from cotan.lax._callbacks import DebugEffect, debug_callback
from cotan.lax._tokens import Sink


class InspectSharding(Sink):
    """The partitioner calls `callback` when it meets this. A program on one device does so when it runs."""

    cache_types = False
    _effects = frozenset({DebugEffect()})

    def evaluate(self, x: Any, *, callback: Callable[[Any], Any]) -> list[Any]:
        callback(x.sharding)
        return []

    def expand(self, x: Any, **params: Any) -> list[Any]:
        debug_callback(lambda value: params["callback"](value.sharding), x)
        return []


inspect_sharding_p = InspectSharding("inspect_sharding")


def inspect_array_sharding(value: PyTree, *, callback: Callable[[Any], Any]) -> None:
    """Call `callback` with the sharding that each array of `value` has, or is given by the partitioner."""
    for leaf in tree_leaves(value):
        inspect_sharding_p.bind(leaf, callback=callback)


def visualize_sharding(
    shape: Sequence[int],
    sharding: Any,
    *,
    use_color: bool = True,
    scale: float = 1.0,
    min_width: int = 9,
    max_width: int = 80,
    color_map: Any = None,
) -> None:
    """Print a grid of the blocks of a vector or a matrix, each with the devices that hold it. It is plain text."""
    if len(shape) not in (1, 2):
        raise ValueError(f"visualize_sharding only works for shapes with 1 and 2 dimensions, but got {tuple(shape)}.")
    holders: dict[tuple[int, ...], list[Any]] = {}
    for device, index in sharding.devices_indices_map(tuple(shape)).items():
        holders.setdefault((0, *[part.start or 0 for part in index])[-2:], []).append(device)
    labels = {
        corner: f"{devices[0].platform.upper()} {','.join(str(device.id) for device in devices)}"
        for corner, devices in sorted(holders.items())
    }
    rows = [[labels[corner] for corner in row] for _, row in itertools.groupby(labels, lambda corner: corner[0])]
    width = max(min(int(min_width * scale), max_width // len(rows[0])), *map(len, labels.values()))
    rule = "+" + ("-" * width + "+") * len(rows[0]) + "\n"
    sys.stdout.write(rule + "".join("|" + "|".join(x.center(width) for x in row) + "|\n" + rule for row in rows))


def visualize_array_sharding(arr: Any, **kwargs: Any) -> None:
    """`visualize_sharding` for an array, which may be traced."""
    shape = arr.shape
    inspect_array_sharding(arr, callback=lambda sharding: visualize_sharding(shape, sharding, **kwargs))
