"""Pytrees: nested containers of arrays, and the registration of new kinds of container."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

from cotan._core import tree as _tree
from cotan._core.tree import (
    DictKey,
    FlattenedIndexKey,
    GetAttrKey,
    PyTreeDef,
    SequenceKey,
    keystr,
    register_pytree_node,
    tree_flatten,
    tree_flatten_with_path,
    tree_leaves,
    tree_map,
    tree_structure,
    tree_unflatten,
    treedef_tuple,
)
from cotan._core.typing import PyTree

__all__ = [
    "DictKey",
    "FlattenedIndexKey",
    "GetAttrKey",
    "KeyEntry",
    "KeyPath",
    "Partial",
    "PyTreeDef",
    "SequenceKey",
    "all_leaves",
    "default_registry",
    "flatten_one_level",
    "flatten_one_level_with_keys",
    "is_tree_node",
    "keystr",
    "register_dataclass",
    "register_pytree_node",
    "register_pytree_node_class",
    "register_pytree_with_keys",
    "register_pytree_with_keys_class",
    "register_static",
    "tree_all",
    "tree_broadcast",
    "tree_flatten",
    "tree_flatten_with_path",
    "tree_leaves",
    "tree_leaves_with_path",
    "tree_map",
    "tree_map_with_path",
    "tree_reduce",
    "tree_reduce_associative",
    "tree_structure",
    "tree_transpose",
    "tree_unflatten",
    "treedef_children",
    "treedef_is_leaf",
    "treedef_tuple",
]

KeyEntry = TypeVar("KeyEntry", bound=Any)
KeyPath: TypeAlias = tuple[KeyEntry, ...]
_Class = TypeVar("_Class", bound=type)
_IsLeaf: TypeAlias = Callable[..., bool] | None
_MISSING: Any = object()


def register_pytree_node_class(cls: _Class) -> _Class:
    """Make a class a container through its `tree_flatten` method and its `tree_unflatten` class method."""
    register_pytree_node(cls, lambda x: x.tree_flatten(), cls.tree_unflatten)  # type: ignore[attr-defined]
    return cls


def register_pytree_with_keys(
    nodetype: type,
    flatten_with_keys: Callable[[Any], tuple[Iterable[tuple[Any, Any]], Any]],
    unflatten_func: Callable[[Any, Any], Any],
    flatten_func: Callable[[Any], tuple[Iterable[Any], Any]] | None = None,
) -> None:
    """Like `register_pytree_node`, with each child paired with the key that names it in paths."""

    def without_keys(node: Any) -> tuple[list[Any], Any]:
        pairs, data = flatten_with_keys(node)
        return [child for _, child in pairs], data

    register_pytree_node(nodetype, flatten_func or without_keys, unflatten_func, flatten_with_keys)


def register_pytree_with_keys_class(cls: _Class) -> _Class:
    """Make a class a container through its `tree_flatten_with_keys` method and `tree_unflatten` class method."""
    methods: Any = cls
    plain = (lambda x: x.tree_flatten()) if hasattr(cls, "tree_flatten") else None
    register_pytree_with_keys(cls, lambda x: x.tree_flatten_with_keys(), methods.tree_unflatten, plain)
    return cls


def register_static(cls: _Class) -> _Class:
    """Make the instances of a hashable class part of a tree's structure, so that `jit` specialises on them."""
    register_pytree_node(cls, lambda x: ((), x), lambda x, _: x)
    return cls


def _dataclass_fields(
    cls: type, data: Sequence[str] | None, meta: Sequence[str] | None, dropped: Sequence[str]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    import dataclasses

    if (data is None) != (meta is None):
        raise TypeError("register_dataclass: data_fields and meta_fields must both be specified when either is.")
    if not dataclasses.is_dataclass(cls):
        if data is None or meta is None:
            raise TypeError(f"register_dataclass: {cls} is not a dataclass, so pass data_fields and meta_fields.")
        return tuple(data), tuple(meta)
    fields = [field for field in dataclasses.fields(cls) if field.name not in dropped]
    if data is None or meta is None:
        data = [field.name for field in fields if not field.metadata.get("static")]
        meta = [field.name for field in fields if field.metadata.get("static")]
    expected, given = {field.name for field in fields if field.init}, {*data, *meta}
    if expected != given:
        raise ValueError(
            f"data_fields and meta_fields must name exactly the fields that {cls.__name__}() takes. Missing fields: "
            f"{sorted(expected - given)}; add them to drop_fields to leave them out. "
            f"Unexpected fields: {sorted(given - expected)}."
        )
    return tuple(data), tuple(meta)


def register_dataclass(
    nodetype: _Class,
    data_fields: Sequence[str] | None = None,
    meta_fields: Sequence[str] | None = None,
    drop_fields: Sequence[str] = (),
) -> _Class:
    """Make a dataclass a container. Its `meta_fields`, by default those made by `tree.static`, are structure."""
    data, meta = _dataclass_fields(nodetype, data_fields, meta_fields, drop_fields)
    if both := set(data) & set(meta):
        raise ValueError(f"data_fields and meta_fields must not overlap, but both have {sorted(both)}.")
    names, keys = meta + data, [GetAttrKey(name) for name in data]

    def flatten(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(node, name) for name in data], tuple([getattr(node, name) for name in meta])

    def flatten_with_keys(node: Any) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        children, static = flatten(node)
        return list(zip(keys, children)), static

    def unflatten(static: tuple[Any, ...], children: Iterable[Any]) -> Any:
        return nodetype(**dict(zip(names, (*static, *children))))

    register_pytree_node(nodetype, flatten, unflatten, flatten_with_keys)
    return nodetype


class _OpaqueCallable:
    """Hides a `partial` from `functools.partial`, which would otherwise move its arguments into the leaves."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name not in ("func", "args", "keywords"):
            raise AttributeError(name)
        return getattr(self.function, name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _OpaqueCallable) and self.function == other.function

    def __hash__(self) -> int:
        return hash(self.function)

    def __repr__(self) -> str:
        return repr(self.function)


class Partial(functools.partial):
    """A `functools.partial` that is a pytree: its arguments are leaves, so it can be passed to a jitted function."""

    def __new__(cls, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Partial":
        function = _OpaqueCallable(func) if isinstance(func, functools.partial) else func
        return super().__new__(cls, function, *args, **kwargs)


register_pytree_node(
    Partial, lambda x: ((x.args, x.keywords), x.func), lambda func, parts: Partial(func, *parts[0], **parts[1])
)


def is_tree_node(typ: type) -> bool:
    """Whether values of this class are containers."""
    return _tree.handler_for(typ) is not None


def all_leaves(iterable: Iterable[Any], is_leaf: _IsLeaf = None) -> bool:
    """Whether none of the items is a container."""
    return all((is_leaf is not None and is_leaf(x)) or not is_tree_node(type(x)) for x in iterable)


def _handler(tree: PyTree) -> _tree.Handler:
    if (handler := _tree.handler_for(type(tree))) is None:
        raise ValueError(f"can't tree-flatten type: {type(tree)}. It is a leaf.")
    return handler


def flatten_one_level(tree: PyTree) -> tuple[Iterable[PyTree], Hashable]:
    """The children of a container, and its static data."""
    return _handler(tree).to_iter(tree)


def flatten_one_level_with_keys(tree: PyTree) -> tuple[Iterable[tuple[Any, PyTree]], Hashable]:
    """The children of a container, each paired with its key, and its static data."""
    return _tree.children_with_keys(tree, _handler(tree))


class _Registry:
    """The one table of container classes, as an object."""

    flatten = staticmethod(tree_flatten)
    is_node = staticmethod(is_tree_node)
    flatten_one_level_with_keys = staticmethod(flatten_one_level_with_keys)

    def flatten_one_level(self, tree: PyTree) -> tuple[Iterable[PyTree], Hashable] | None:
        return flatten_one_level(tree) if is_tree_node(type(tree)) else None

    def flatten_with_path(self, tree: PyTree, leaf_predicate: _IsLeaf = None) -> tuple[list[Any], PyTreeDef]:
        return tree_flatten_with_path(tree, leaf_predicate, True)


default_registry = _Registry()


def treedef_children(treedef: PyTreeDef) -> list[PyTreeDef]:
    """The structures of the root's children."""
    return treedef.children()


def treedef_is_leaf(treedef: PyTreeDef) -> bool:
    """Whether a structure has nothing below its root."""
    return treedef.num_nodes == 1


def tree_all(tree: PyTree, *, is_leaf: _IsLeaf = None) -> bool:
    """Whether every leaf is true."""
    return all(tree_leaves(tree, is_leaf))


def tree_broadcast(prefix_tree: PyTree, full_tree: PyTree, is_leaf: _IsLeaf = None) -> PyTree:
    """A tree like `full_tree` in which each leaf is the leaf of `prefix_tree` above it."""
    treedef = tree_structure(full_tree)
    return treedef.unflatten(_tree.broadcast_prefix(prefix_tree, treedef, is_leaf))


def tree_leaves_with_path(
    tree: PyTree, is_leaf: _IsLeaf = None, is_leaf_takes_path: bool = False
) -> list[tuple[tuple[Any, ...], Any]]:
    """The leaves of a tree, each paired with the keys that lead to it."""
    return tree_flatten_with_path(tree, is_leaf, is_leaf_takes_path)[0]


def tree_map_with_path(
    f: Callable[..., Any], tree: PyTree, *rest: PyTree, is_leaf: _IsLeaf = None, is_leaf_takes_path: bool = False
) -> PyTree:
    """Like `tree_map`, with each leaf's path as the first argument of `f`."""
    pairs, treedef = tree_flatten_with_path(tree, is_leaf, is_leaf_takes_path)
    return treedef.unflatten([f(*pair, *others) for pair, *others in zip(pairs, *map(treedef.flatten_up_to, rest))])


def tree_reduce(
    function: Callable[[Any, Any], Any], tree: PyTree, initializer: Any = _MISSING, is_leaf: _IsLeaf = None
) -> Any:
    """Fold the leaves from left to right."""
    start = () if initializer is _MISSING else (initializer,)
    return functools.reduce(function, tree_leaves(tree, is_leaf), *start)


def tree_reduce_associative(
    operation: Callable[[Any, Any], Any], tree: PyTree, *, identity: Any = _MISSING, is_leaf: _IsLeaf = None
) -> Any:
    """Combine the leaves in a balanced tree of operations. `identity` is the result when there are none."""

    def combine(values: list[Any]) -> Any:
        half = len(values) // 2
        return operation(combine(values[:half]), combine(values[half:])) if half else values[0]

    if leaves := tree_leaves(tree, is_leaf):
        return combine(leaves)
    if identity is _MISSING:
        raise TypeError("Must specify identity for parallel reduction of empty sequence.")
    return identity


def tree_transpose(outer_treedef: PyTreeDef, inner_treedef: PyTreeDef | None, pytree_to_transpose: PyTree) -> PyTree:
    """Turn an outer tree of inner trees into an inner tree of outer ones. None takes the inner one from the data."""
    if inner_treedef is None:
        inner_treedef = tree_structure(outer_treedef.flatten_up_to(pytree_to_transpose)[0])
    leaves, treedef = tree_flatten(pytree_to_transpose)
    width = inner_treedef.num_leaves
    if len(leaves) != width * outer_treedef.num_leaves:
        raise TypeError(f"Mismatch\n{treedef}\n != \n{outer_treedef.compose(inner_treedef)}")
    return inner_treedef.unflatten(outer_treedef.unflatten(leaves[column::width]) for column in range(width))
