"""`composite`: a call that has a name and attributes."""

import functools
from collections.abc import Callable
from typing import Any

from cotan._core.array import typeof
from cotan._core.jaxpr import ClosedJaxpr
from cotan._core.tree import tree_flatten
from cotan.interpreters._tracing import trace_tree
from cotan.lax._call import Jit

__all__ = ["composite"]


class Composite(Jit):
    def evaluate(self, *args: Any, jaxpr: ClosedJaxpr, **params: Any) -> list[Any]:
        return jaxpr(*args)


composite_p = Composite("composite")


def composite(decomposition: Callable[..., Any], name: str, version: int = 0) -> Callable[..., Any]:
    """`decomposition` as one named equation, for interpreters to recognise. Keyword arguments are its attributes."""

    @functools.wraps(decomposition)
    def call(*args: Any, **kwargs: Any) -> Any:
        leaves, in_tree = tree_flatten(args)
        jaxpr, captured, out_tree = trace_tree(
            functools.partial(decomposition, **kwargs), in_tree, [typeof(x) for x in leaves], "composite"
        )
        attributes = tuple(sorted(kwargs.items()))
        params = {"name": name, "attributes": attributes, "version": version, "jaxpr": jaxpr}
        return out_tree.unflatten(composite_p.bind(*captured, *leaves, **params))

    return call
