"""Small helpers for parameter trees, metrics and random keys."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np

from cotan import Array, random, tree, tree_util
from cotan import numpy as jnp
from cotan._core.source import with_user_line
from cotan.toolkit._arrays import squared, widened

__all__ = [
    "GenerateRNG",
    "JaxRNG",
    "average_metrics",
    "count_num_params",
    "flatten_tree",
    "global_norm",
    "named_tree_map",
]

IsLeaf = Callable[[Any], bool] | None


def _name(path: Sequence[Any], sep: str | None) -> Any:
    names = tuple(tree_util.keystr((key,), simple=True) for key in path)
    return names if sep is None else sep.join(names)


def named_tree_map(
    f: Callable[..., Any], pytree: Any, *rest: Any, is_leaf: IsLeaf = None, sep: str | None = "/"
) -> Any:
    """`tree.map` in which `f` first gets the leaf's name: its path joined by `sep`, or as a tuple if that is None."""
    return tree.map_with_path(lambda path, *leaves: f(_name(path, sep), *leaves), pytree, *rest, is_leaf=is_leaf)


def flatten_tree(pytree: Any, is_leaf: IsLeaf = None, sep: str | None = "/") -> dict[Any, Any]:
    """The leaves by name, as `named_tree_map` names them."""
    flat = {}
    for path, leaf in tree.leaves_with_path(pytree, is_leaf=is_leaf):
        name = _name(path, sep)
        if name in flat:
            raise ValueError(with_user_line(f"Two leaves are both named {name!r}. Rename one of their keys."))
        flat[name] = leaf
    return flat


def global_norm(pytree: Any) -> Array:
    """The Euclidean norm of all the leaves together, in at least float32."""
    return jnp.sqrt(sum(jnp.sum(squared(widened(x))) for x in tree.leaves(pytree)))


def average_metrics(metrics: Iterable[Any]) -> Any:
    """The mean of each leaf over several trees of one structure, and over the leaf's own elements."""
    trees = list(metrics)
    if not trees:
        raise ValueError(with_user_line("average_metrics needs at least one tree of metrics."))
    return tree.map(lambda *values: jnp.mean(jnp.stack(values)), *trees)


def count_num_params(pytree: Any) -> int:
    """The number of elements in all the leaves."""
    return sum(math.prod(np.shape(x)) for x in tree.leaves(pytree))


class JaxRNG:
    """A source of fresh keys. Call it with nothing for a key, a count for a tuple, or names for a dict."""

    def __init__(self, rng: Array) -> None:
        self.rng = rng

    @classmethod
    def from_seed(cls, seed: int) -> Self:
        """A source that starts from `random.key(seed)`."""
        return cls(random.key(seed))

    def __call__(self, keys: int | Iterable[str] | None = None) -> Any:
        if keys is None:
            return self(1)[0]
        if isinstance(keys, (int, np.integer)):
            self.rng, *fresh = random.split(self.rng, keys + 1)
            return tuple(fresh)
        names = [keys] if isinstance(keys, str) else list(keys)
        return dict(zip(names, self(len(names))))


class GenerateRNG:
    """An endless iterator of fresh keys."""

    def __init__(self, seed: int = 0) -> None:
        self._source = JaxRNG.from_seed(seed)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Array:
        return self._source()
