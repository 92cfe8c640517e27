"""Pytrees: the registry of containers, tree definitions, and flattening."""

import collections
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from cotan._core.typing import PyTree

MAX_DEPTH = 900


class _Key:
    """One step of a path into a tree."""

    __slots__ = ("_step",)

    def __init__(self, step: Any) -> None:
        self._step = step

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._step == other._step

    def __hash__(self) -> int:
        return hash(self._step)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.__match_args__[0]}={self._step!r})"  # type: ignore[attr-defined]


class SequenceKey(_Key):
    """A position in a list or tuple."""

    __match_args__ = ("idx",)
    idx = property(lambda self: self._step)

    def __init__(self, idx: int) -> None:
        self._step = idx

    def __str__(self) -> str:
        return f"[{self._step!r}]"


class DictKey(_Key):
    """A key of a dictionary."""

    __match_args__ = ("key",)
    key = property(lambda self: self._step)

    def __init__(self, key: Hashable) -> None:
        self._step = key

    def __str__(self) -> str:
        return f"[{self._step!r}]"


class GetAttrKey(_Key):
    """An attribute of an object."""

    __match_args__ = ("name",)
    name = property(lambda self: self._step)

    def __init__(self, name: str) -> None:
        self._step = name

    def __str__(self) -> str:
        return f".{self._step}"


class FlattenedIndexKey(_Key):
    """A child of a node that was registered without keys."""

    __match_args__ = ("key",)
    key = property(lambda self: self._step)

    def __init__(self, key: int) -> None:
        self._step = key

    def __str__(self) -> str:
        return f"[<flat index {self._step}>]"


class Handler(NamedTuple):
    to_iter: Callable[[Any], tuple[Iterable[Any], Any]]
    from_iter: Callable[[Any, Sequence[Any]], Any]
    with_keys: Callable[[Any], tuple[Iterable[tuple[Any, Any]], Any]] | None = None


def _sorted_keys(mapping: Any) -> tuple[Any, ...]:
    try:
        return tuple(sorted(mapping))
    except TypeError as error:
        raise ValueError(f"The keys of a dictionary in a pytree must be comparable with each other: {error}") from None


def _flatten_dict(mapping: Any) -> tuple[list[Any], tuple[Any, ...]]:
    keys = _sorted_keys(mapping)
    return [mapping[key] for key in keys], keys


def _flatten_defaultdict(mapping: Any) -> tuple[list[Any], Any]:
    children, keys = _flatten_dict(mapping)
    return children, (mapping.default_factory, keys)


def _sequence_with_keys(items: Any) -> tuple[list[tuple[Any, Any]], None]:
    return [(SequenceKey(i), item) for i, item in enumerate(items)], None


def _keyed(mapping: Any, keys: Iterable[Any]) -> list[tuple[Any, Any]]:
    return [(DictKey(key), mapping[key]) for key in keys]


registry: dict[type, Handler] = {
    tuple: Handler(lambda x: (x, None), lambda _, children: tuple(children), _sequence_with_keys),
    list: Handler(lambda x: (x, None), lambda _, children: list(children), _sequence_with_keys),
    type(None): Handler(lambda x: ((), None), lambda _, children: None),
    dict: Handler(
        _flatten_dict,
        lambda keys, children: dict(zip(keys, children)),
        lambda x: (_keyed(x, _sorted_keys(x)), _sorted_keys(x)),
    ),
    collections.OrderedDict: Handler(
        lambda x: (x.values(), tuple(x)),
        lambda keys, children: collections.OrderedDict(zip(keys, children)),
        lambda x: (_keyed(x, x), tuple(x)),
    ),
    collections.defaultdict: Handler(
        _flatten_defaultdict,
        lambda data, children: collections.defaultdict(data[0], zip(data[1], children)),
        lambda x: (_keyed(x, _sorted_keys(x)), (x.default_factory, _sorted_keys(x))),
    ),
}
_NAMED_TUPLE = Handler(
    lambda x: (x, type(x)),
    lambda cls, children: cls(*children),
    lambda x: ([(GetAttrKey(name), item) for name, item in zip(x._fields, x)], type(x)),
)


def handler_for(cls: type) -> Handler | None:
    """How to take apart a value of this exact class, or None for a leaf."""
    handler = registry.get(cls)
    if handler is None and issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return _NAMED_TUPLE
    return handler


def register_pytree_node(
    nodetype: type,
    flatten_func: Callable[[Any], tuple[Iterable[Any], Any]],
    unflatten_func: Callable[[Any, Any], Any],
    flatten_with_keys_func: Callable[[Any], tuple[Iterable[tuple[Any, Any]], Any]] | None = None,
) -> None:
    """Make a class a container: `flatten_func` gives (children, data); `unflatten_func(data, children)` undoes it."""
    if nodetype in registry:
        raise ValueError(f"Duplicate custom PyTreeDef type registration for {nodetype}.")
    registry[nodetype] = Handler(flatten_func, unflatten_func, flatten_with_keys_func)


# A node is (class, data, number of children), or None for a leaf.
Node = tuple[type, Any, int] | None


class PyTreeDef:
    """The structure of a pytree: its nodes, each before its children."""

    __slots__ = ("nodes", "num_leaves", "_hash")

    def __init__(self, nodes: tuple[Node, ...], num_leaves: int) -> None:
        self.nodes, self.num_leaves = nodes, num_leaves
        self._hash: int | None = None

    @property
    def num_nodes(self) -> int:
        return len(self.nodes)

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        try:
            return type(other) is PyTreeDef and self.nodes == other.nodes
        except ValueError as error:
            raise ValueError(
                "Comparing the static data of two pytrees failed. It must be hashable and have simple equality, "
                f"so it cannot hold arrays: {error}"
            ) from error

    def __hash__(self) -> int:
        if self._hash is None:
            # Node data need not be hashable, so only equality looks at it.
            self._hash = hash(tuple([node and (node[0], node[2]) for node in self.nodes]))
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return PyTreeDef, (self.nodes, self.num_leaves)

    def unflatten(self, leaves: Iterable[Any]) -> PyTree:
        """The tree with this structure and these leaves."""
        remaining = list(leaves)
        if len(remaining) != self.num_leaves:
            amount = "Too few" if len(remaining) < self.num_leaves else "Too many"
            raise ValueError(f"{amount} leaves for PyTreeDef; expected {self.num_leaves}, got {len(remaining)}")
        return self._fold(remaining, _rebuild)

    def _fold(self, leaves: Iterable[Any], combine: Callable[[type, Any, list[Any]], Any]) -> Any:
        """Build a value for each node from those of its children, left to right."""
        next_leaf = iter(leaves).__next__
        children: list[Any] = []
        open_nodes: list[tuple[Any, list[Any]]] = []
        current: Any = (None, None, -1)
        for node in self.nodes:
            if node is None:
                children.append(next_leaf())
            else:
                open_nodes.append((current, children))
                current, children = node, []
            while len(children) == current[2]:
                value = combine(current[0], current[1], children)
                current, children = open_nodes.pop()
                children.append(value)
        return children[0]

    def walk(
        self, f_node: Callable[[Any, Any], Any], f_leaf: Callable[[Any], Any] | None, leaves: Iterable[Any]
    ) -> Any:
        """Fold the tree: `f_leaf(leaf)` for each leaf, `f_node(children, data)` for each container."""
        values = leaves if f_leaf is None else map(f_leaf, leaves)
        return self._fold(values, lambda cls, data, children: f_node(tuple(children), data))

    def flatten_up_to(self, tree: PyTree) -> list[Any]:
        """The subtrees of `tree` that sit where this structure has leaves."""
        found, pending = [], [tree]
        for node in self.nodes:
            value = pending.pop()
            if node is None:
                found.append(value)
                continue
            cls, data, count = node
            if type(value) is not cls:
                name = "None" if cls is type(None) else cls.__name__
                if cls not in (tuple, list, dict, type(None)):
                    raise ValueError(f"Custom node type mismatch: expected type: {cls}, value: {value!r}.")
                raise ValueError(f"Expected {name}, got {value!r}.")
            children, their_data = (registry.get(cls) or _NAMED_TUPLE).to_iter(value)
            children = list(children)
            if cls is dict and their_data != data:
                raise ValueError(f"Dict key mismatch; expected keys: {list(data)}; present keys: {list(their_data)}.")
            if their_data is not data and their_data != data:
                raise ValueError(f"Mismatch custom node data: {data!r} != {their_data!r}; value: {value!r}.")
            if len(children) != count:
                raise ValueError(f"{cls.__name__} arity mismatch: {len(children)} != {count}; value: {value!r}.")
            pending.extend(reversed(children))
        return found

    def children(self) -> list["PyTreeDef"]:
        """The structures of the root's children."""
        found, start, open_slots = [], 1, 1
        for position, node in enumerate(self.nodes[1:], 2):
            open_slots += (node[2] if node else 0) - 1
            if open_slots == 0:
                nodes = self.nodes[start:position]
                found.append(PyTreeDef(nodes, nodes.count(None)))
                start, open_slots = position, 1
        return found

    def node_data(self) -> tuple[type, Any] | None:
        """The root's class and static data, or None for a leaf."""
        root = self.nodes[0]
        if root is None:
            return None
        return root[0], list(root[1]) if root[0] is dict else root[1] if root[0] in registry else None

    def compose(self, inner: "PyTreeDef") -> "PyTreeDef":
        """This structure with `inner` in place of every leaf."""
        nodes = tuple(part for node in self.nodes for part in (inner.nodes if node is None else (node,)))
        return PyTreeDef(nodes, self.num_leaves * inner.num_leaves)

    def __repr__(self) -> str:
        return f"PyTreeDef({self._fold('*' * self.num_leaves, _show)})"


def _rebuild(cls: type, data: Any, children: list[Any]) -> Any:
    return (registry.get(cls) or _NAMED_TUPLE).from_iter(data, tuple(children))


def _show(cls: type, data: Any, children: list[str]) -> str:
    inside = ", ".join(children)
    if cls is tuple:
        return f"({inside}{',' if len(children) == 1 else ''})"
    if cls is list:
        return f"[{inside}]"
    if cls is dict:
        return "{" + ", ".join(f"{key!r}: {child}" for key, child in zip(data, children)) + "}"
    if cls is type(None):
        return "None"
    label = f"{cls.__name__}[{data!r}]" if cls in registry else f"namedtuple[{cls.__name__}]"
    return f"CustomNode({label}, [{inside}])"


LEAF = PyTreeDef((None,), 1)


def _too_deep() -> RecursionError:
    return RecursionError(f"A pytree is nested more than {MAX_DEPTH} deep. Does it contain itself?")


def _flatten(
    tree: Any, leaves: list[Any], nodes: list[Node], is_leaf: Callable[[Any], bool] | None, depth: int
) -> None:
    cls = type(tree)
    handler = registry.get(cls)
    if handler is None and isinstance(tree, tuple):
        handler = handler_for(cls)
    if (is_leaf is not None and is_leaf(tree)) or handler is None:
        leaves.append(tree)
        nodes.append(None)
        return
    if depth > MAX_DEPTH:
        raise _too_deep()
    children, data = handler.to_iter(tree)
    if type(children) is not tuple and type(children) is not list:
        children = list(children)
    nodes.append((cls, data, len(children)))
    for child in children:
        _flatten(child, leaves, nodes, is_leaf, depth + 1)


def tree_flatten(tree: PyTree, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], PyTreeDef]:
    """The leaves of a tree, left to right, and its structure."""
    leaves: list[Any] = []
    nodes: list[Node] = []
    _flatten(tree, leaves, nodes, is_leaf, 0)
    return leaves, PyTreeDef(tuple(nodes), len(leaves))


def tree_unflatten(treedef: PyTreeDef, leaves: Iterable[Any]) -> PyTree:
    """The inverse of `tree_flatten`."""
    return treedef.unflatten(leaves)


def tree_leaves(tree: PyTree, is_leaf: Callable[[Any], bool] | None = None) -> list[Any]:
    """The leaves of a tree, left to right."""
    return tree_flatten(tree, is_leaf)[0]


def tree_structure(tree: PyTree, is_leaf: Callable[[Any], bool] | None = None) -> PyTreeDef:
    """The structure of a tree, without its leaves."""
    return tree_flatten(tree, is_leaf)[1]


def tree_map(
    f: Callable[..., Any], tree: PyTree, *rest: PyTree, is_leaf: Callable[[Any], bool] | None = None
) -> PyTree:
    """A tree like `tree` holding `f` of each leaf, and of the matching parts of the other trees."""
    leaves, treedef = tree_flatten(tree, is_leaf)
    return treedef.unflatten([f(*parts) for parts in zip(leaves, *map(treedef.flatten_up_to, rest))])


def treedef_tuple(treedefs: Iterable[PyTreeDef]) -> PyTreeDef:
    """The structure of a tuple of trees."""
    parts = list(treedefs)
    nodes = ((tuple, None, len(parts)), *(node for part in parts for node in part.nodes))
    return PyTreeDef(nodes, sum(part.num_leaves for part in parts))


def children_with_keys(tree: PyTree, handler: Handler) -> tuple[list[tuple[Any, Any]], Any]:
    if handler.with_keys is not None:
        pairs, data = handler.with_keys(tree)
        return list(pairs), data
    children, data = handler.to_iter(tree)
    return [(FlattenedIndexKey(i), child) for i, child in enumerate(children)], data


def tree_flatten_with_path(
    tree: PyTree, is_leaf: Callable[..., bool] | None = None, is_leaf_takes_path: bool = False
) -> tuple[list[tuple[tuple[Any, ...], Any]], PyTreeDef]:
    """Like `tree_flatten`, with each leaf paired with the keys that lead to it."""
    found: list[tuple[tuple[Any, ...], Any]] = []
    nodes: list[Node] = []
    pending: list[tuple[tuple[Any, ...], Any]] = [((), tree)]
    while pending:
        path, value = pending.pop()
        stop = is_leaf is not None and (is_leaf(path, value) if is_leaf_takes_path else is_leaf(value))
        if stop or (handler := handler_for(type(value))) is None:
            found.append((path, value))
            nodes.append(None)
            continue
        if len(path) > MAX_DEPTH:
            raise _too_deep()
        pairs, data = children_with_keys(value, handler)
        nodes.append((type(value), data, len(pairs)))
        pending.extend(((*path, key), child) for key, child in reversed(pairs))
    return found, PyTreeDef(tuple(nodes), len(found))


def keystr(keys: Iterable[Any], *, simple: bool = False, separator: str = "") -> str:
    """A path as text, such as `['layers'][0].weight`; `simple` leaves out the brackets, quotes and dots."""
    return separator.join(str(key._step) if simple and isinstance(key, _Key) else str(key) for key in keys)


def leaf_paths(treedef: PyTreeDef) -> list[str]:
    """The path of each leaf as text, for error messages."""
    placeholder = treedef.unflatten([object() for _ in range(treedef.num_leaves)])
    return [keystr(path) for path, _ in tree_flatten_with_path(placeholder)[0]]


def broadcast_prefix(prefix: PyTree, treedef: PyTreeDef, is_leaf: Callable[[Any], bool] | None = None) -> list[Any]:
    """For each leaf of `treedef`, the leaf of `prefix` above it. Raises ValueError if `prefix` is not a prefix."""
    leaves, prefix_def = tree_flatten(prefix, is_leaf)
    found, position = [], 0
    remaining = iter(leaves)
    for node in prefix_def.nodes:
        if node is not None:
            if node != treedef.nodes[position]:
                raise ValueError(f"{prefix_def} is not a prefix of {treedef}")
            position += 1
            continue
        value, open_slots = next(remaining), 1
        while open_slots:
            below = treedef.nodes[position]
            position += 1
            open_slots += (below[2] if below else 0) - 1
            if below is None:
                found.append(value)
    return found
