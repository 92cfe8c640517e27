"""Derivatives with respect to the stored values of sparse arrays."""

import functools
from collections.abc import Callable
from typing import Any

import cotan
from cotan import numpy as jnp
from cotan.experimental.sparse._base import JAXSparse, is_sparse, refuse
from cotan.experimental.sparse._batched import Batched
from cotan.tree_util import register_pytree_node, tree_map


class _Values:
    """A sparse array as a pytree whose only leaf is its data. `pattern` gives the rest, and compares by identity."""

    def __init__(self, data: Any, pattern: Callable[[], JAXSparse]) -> None:
        self.data, self.pattern = data, pattern

    def restored(self) -> JAXSparse:
        """The sparse array. The axes that a Jacobian puts in front of the data become batch axes."""
        mat = self.pattern()
        if extra := self.data.shape[: self.data.ndim - mat.data.ndim]:
            if not isinstance(mat, Batched):
                refuse(NotImplementedError, f"{type(mat).__name__} has no batch axes to hold a Jacobian. Use BCOO.")
            mat = mat._map_buffers(lambda x: jnp.broadcast_to(x, extra + x.shape), extra + mat.shape)
        return mat._replace(data=self.data)


register_pytree_node(_Values, lambda x: ((x.data,), x.pattern), lambda pattern, leaves: _Values(leaves[0], pattern))


def _hide(tree: Any) -> Any:
    return tree_map(lambda x: _Values(x.data, lambda: x) if is_sparse(x) else x, tree, is_leaf=is_sparse)


def _restore(tree: Any) -> Any:
    return tree_map(lambda x: x.restored() if type(x) is _Values else x, tree, is_leaf=lambda x: type(x) is _Values)


def _for_sparse(name: str) -> Callable[..., Any]:
    def transform(fun: Callable[..., Any], argnums: Any = 0, has_aux: bool = False, **kwargs: Any) -> Any:
        derivative = getattr(cotan, name)(
            lambda *args, **keywords: fun(*_restore(args), **keywords), argnums=argnums, has_aux=has_aux, **kwargs
        )
        return functools.wraps(fun)(lambda *args, **keywords: _restore(derivative(*_hide(args), **keywords)))

    transform.__name__ = transform.__qualname__ = name
    transform.__doc__ = f"`cotan.{name}`, where the derivative for a sparse argument is sparse, with the same entries."
    return transform


grad, value_and_grad, jacfwd, jacrev, jacobian = map(
    _for_sparse, ("grad", "value_and_grad", "jacfwd", "jacrev", "jacobian")
)
