import collections
import dataclasses
import functools
import operator
import pickle

import jax
import numpy as np
import pytest
from oracle import check, check_error, lookup

import cotan
from cotan import tree, tree_util

Point = collections.namedtuple("Point", "x y")


def random_tree(rng, depth=3):
    if depth == 0 or rng.random() < 0.2:
        return int(rng.integers(100)) if rng.random() < 0.85 else None
    children = [random_tree(rng, depth - 1) for _ in range(rng.integers(4))]
    named = list(zip("zay", children))
    makers = [list, tuple, lambda _: dict(named), lambda _: collections.OrderedDict(named), lambda c: Point(c, 1)]
    return makers[rng.integers(len(makers))](children)


QUERIES = [
    lambda u, t: (u.tree_leaves(t), str(u.tree_structure(t))),
    lambda u, t: [
        (u.keystr(path), u.keystr(path, simple=True, separator="/"), x) for path, x in u.tree_leaves_with_path(t)
    ],
    lambda u, t: u.tree_map_with_path(lambda path, x, y: len(path) + x * y, t, t),
    lambda u, t: u.tree_map_with_path(
        lambda path, x: str(x), t, is_leaf=lambda p, x: len(p) == 1, is_leaf_takes_path=True
    ),
    lambda u, t: u.tree_reduce(operator.sub, t, 7),
    lambda u, t: u.tree_reduce_associative(lambda a, b: (a, b), t, identity=0),
    lambda u, t: (u.tree_all(t), u.all_leaves([t, 1]), u.is_tree_node(type(t)), u.treedef_is_leaf(u.tree_structure(t))),
    lambda u, t: u.tree_broadcast([1, 2], [t, (t, 0)]),
    lambda u, t: u.tree_transpose(u.tree_structure([0, 0]), None, [t, u.tree_map(operator.neg, t)]),
    lambda u, t: str(u.treedef_tuple(u.treedef_children(u.tree_structure(t)))),
    lambda u, t: (list(u.flatten_one_level([t, 1])[0]), str(list(u.flatten_one_level_with_keys({"a": t})[0]))),
]


@pytest.mark.parametrize("query", QUERIES)
def test_random_trees_against_jax(query):
    rng = np.random.default_rng(0)
    for _ in range(60):
        value = random_tree(rng)
        assert query(tree_util, value) == query(jax.tree_util, value)


def test_dataclasses():
    @tree_util.register_dataclass
    @dataclasses.dataclass
    class Scaled:
        x: float
        power: int = tree.static(default=2)

    assert [tree_util.keystr(path) for path, _ in tree.leaves_with_path(Scaled(3.0))] == [".x"]
    assert cotan.grad(lambda s: s.x**s.power)(Scaled(3.0, 3)) == Scaled(27.0, 3)
    assert tree.structure(Scaled(1.0, 2)) != tree.structure(Scaled(1.0, 3))


def test_registered_classes():
    @tree_util.register_pytree_with_keys_class
    class Box:
        def __init__(self, content):
            self.content = content

        def tree_flatten_with_keys(self):
            return [(tree_util.GetAttrKey("content"), self.content)], None

        @classmethod
        def tree_unflatten(cls, data, children):
            return cls(*children)

    @tree_util.register_pytree_node_class
    class Bag(Box):
        def tree_flatten(self):
            return [self.content], None

    @tree_util.register_static
    class Label(str):
        pass

    value = Box(Bag([1, Label("a")]))
    assert tree_util.keystr(tree.leaves_with_path(value)[0][0]) == ".content[<flat index 0>][0]"
    assert tree.map(operator.neg, value).content.content == [-1, "a"]


def test_partial_is_a_pytree():
    inner = functools.partial(lambda text, x, y: len(text) * x + y, "abc")
    function = tree_util.Partial(inner, 2.0)
    assert tree.leaves(function) == [2.0]
    assert cotan.jit(lambda f: f(y=1.0))(function) == 7
    assert tree.structure(function) == tree.structure(tree_util.Partial(inner, 5.0))
    assert pickle.loads(pickle.dumps(tree_util.Partial(functools.partial(operator.sub, 5), 3)))() == 2


def fields(*names):
    return dataclasses.make_dataclass("Fields", names)


@pytest.mark.parametrize(
    "call",
    [
        lambda u: u.tree_map(max, [1], [1, 2]),
        lambda u: u.tree_broadcast([1, 2], [1]),
        lambda u: u.tree_reduce(max, []),
        lambda u: u.tree_reduce_associative(max, []),
        lambda u: u.tree_transpose(u.tree_structure([0, 0]), u.tree_structure((0, 0)), [1, 2]),
        lambda u: u.flatten_one_level(1),
        lambda u: u.register_dataclass(fields("a", "b"), ["a"], []),
        lambda u: u.register_dataclass(fields("a"), ["a"], ["a"]),
        lambda u: u.register_dataclass(fields("a"), ["a"]),
        lambda u: u.register_dataclass(type("Plain", (), {})),
    ],
)
def test_errors(call):
    check_error(lambda lib: call(lib.tree_util))


@pytest.mark.parametrize(
    "value", [{"a": np.ones((2, 3), np.float32), "b": 2.0}, [np.int8([1, 2]), np.float16(3), True], [1j, 2.0], (), 3.0]
)
def test_ravel_pytree(value):
    def round_trip(lib, value):
        flat, unravel = lookup(lib, "flatten_util").ravel_pytree(value)
        return flat, unravel(flat * 2)

    check(round_trip, value)


def test_unravel_is_comparable_and_checks_a_mixed_dtype():
    first, second = (cotan.flatten_util.ravel_pytree([x, 1])[1] for x in (1.0, 2.0))
    assert first == second and hash(first) == hash(second)
    with pytest.raises(TypeError, match="expected float32"):
        first(np.int32([1, 2]))
