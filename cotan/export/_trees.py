"""Storing the structure of pytrees. A class is stored as the name that it was registered under, never as code."""

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from cotan._core.source import with_user_line
from cotan._core.tree import MAX_DEPTH, PyTreeDef, handler_for, tree_flatten

T = TypeVar("T")
StoredNode = tuple[str, Any, int] | None  # a kind, its data and the number of children; or a leaf

_BUILT_IN: dict[str, type] = {
    "tuple": tuple,
    "list": list,
    "none": type(None),
    "dict": dict,
    "ordered_dict": collections.OrderedDict,
}
_KINDS = {cls: kind for kind, cls in _BUILT_IN.items()}
_KEY_TYPES = (str, int, bool, float, bytes)


class _Registration(NamedTuple):
    cls: type
    name: str
    write: Callable[[Any], bytes]
    read: Callable[[bytes], Any]
    build: Callable[[Any, Sequence[Any]], Any]


_by_class: dict[type, _Registration] = {}
_by_name: dict[str, _Registration] = {}


def register_pytree_node_serialization(
    nodetype: type[T],
    *,
    serialized_name: str,
    serialize_auxdata: Callable[[Any], bytes],
    deserialize_auxdata: Callable[[bytes], Any],
    from_children: Callable[[Any, Sequence[Any]], Any] | None = None,
) -> type[T]:
    """Let a registered pytree class appear in what is serialized. The process that loads must register it too.

    Its static data goes to bytes and back through the two functions. `from_children(data, children)` makes an
    instance; by default the class's own unflatten function does.
    """
    handler = handler_for(nodetype)
    if nodetype in _by_class or nodetype in _KINDS:
        raise ValueError(with_user_line(f"Duplicate serialization registration for type `{nodetype}`."))
    if serialized_name in _by_name:
        message = f"Duplicate serialization registration for serialized_name `{serialized_name}`"
        raise ValueError(with_user_line(f"{message}, which is that of `{_by_name[serialized_name].cls}`."))
    if handler is None:
        raise ValueError(with_user_line(f"Call tree_util.register_pytree_node for `{nodetype}` first."))
    build = from_children or handler.from_iter
    entry = _Registration(nodetype, serialized_name, serialize_auxdata, deserialize_auxdata, build)
    _by_class[nodetype] = _by_name[serialized_name] = entry
    return nodetype


def register_namedtuple_serialization(nodetype: type[T], *, serialized_name: str) -> type[T]:
    """Let a named tuple class appear in what is serialized. The process that loads must register it too."""
    if not (issubclass(nodetype, tuple) and hasattr(nodetype, "_fields")):
        raise ValueError(with_user_line(f"`{nodetype}` is not a named tuple. Use register_pytree_node_serialization."))
    return register_pytree_node_serialization(
        nodetype,
        serialized_name=serialized_name,
        serialize_auxdata=lambda _: b"",
        deserialize_auxdata=lambda _: nodetype,
        from_children=lambda _, children: nodetype(*children),
    )


def _stored_node(cls: type, data: Any, count: int) -> StoredNode:
    if cls in _KINDS:
        if strays := [key for key in data or () if type(key) not in _KEY_TYPES]:
            message = (
                f"Serialization is supported only for dictionaries whose keys are strings or numbers: {strays[0]!r}"
            )
            raise TypeError(with_user_line(message))
        return _KINDS[cls], data, count
    if cls not in _by_class:
        raise ValueError(
            with_user_line(
                f"Cannot serialize PyTreeDef containing an unregistered type `{cls}`. Use "
                "`export.register_pytree_node_serialization` or `export.register_namedtuple_serialization`."
            )
        )
    written = _by_class[cls].write(data)
    if not isinstance(written, (bytes, bytearray)):
        raise ValueError(with_user_line(f"The serialize_auxdata of `{cls}` must return bytes, not {type(written)}."))
    return "registered", (_by_class[cls].name, bytes(written)), count


def store_tree(tree: PyTreeDef) -> list[StoredNode]:
    """The nodes, each before its children, as plain data."""
    return [node and _stored_node(*node) for node in tree.nodes]


def _loaded_node(kind: str, data: Any, count: int) -> tuple[type, Any, int]:
    children = [0] * count
    if kind == "registered":
        name, written = data
        if name not in _by_name:
            raise LookupError(f"it has a pytree class that is not registered in this process, {name!r:.200}")
        example = _by_name[name].build(_by_name[name].read(written), children)
    else:
        example = handler_for(_BUILT_IN[kind]).from_iter(data, children)  # type: ignore[union-attr]
    # Flattening an instance gives the node in the form that flattening the user's arguments will.
    tree = tree_flatten(example)[1]
    if tree.nodes[0] is None or tree.nodes[0][2] != count or (kind == "dict" and tree.nodes[0][1] != data):
        raise ValueError("a container in a pytree does not hold its children")
    return tree.nodes[0]


def load_tree(stored: Sequence[StoredNode], num_leaves: int) -> PyTreeDef:
    """The inverse of `store_tree`, for data that may be damaged."""
    open_slots = [1]  # for each container that is being read, how many children are still to come
    expected = 1
    for position, node in enumerate(stored):
        count = 0 if node is None else node[2]
        expected += count - 1
        if not open_slots or count < 0 or expected >= len(stored) - position or len(open_slots) > MAX_DEPTH:
            raise ValueError("the nodes of a pytree do not make one tree")
        open_slots[-1] -= 1
        open_slots.append(count)
        while open_slots and not open_slots[-1]:
            open_slots.pop()
    if open_slots or sum(node is None for node in stored) != num_leaves:
        raise ValueError("a pytree does not fit the program")
    return PyTreeDef(tuple(None if node is None else _loaded_node(*node) for node in stored), num_leaves)
