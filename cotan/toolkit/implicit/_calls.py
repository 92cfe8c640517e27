"""How implicit arrays pass into calls, branches, loops and custom derivatives: as their leaves."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import cotan
from cotan import lax
from cotan._core.jaxpr import memoised
from cotan._core.lists import merge, select, split_list
from cotan.extend.core import ClosedJaxpr, Primitive
from cotan.interpreters import ad
from cotan.lax._custom_call import FlatFunction, ForwardRule, ReverseRule
from cotan.toolkit.implicit._array import ImplicitArray, aux_field, is_implicit, materialize_nested
from cotan.toolkit.implicit._handlers import handler_count, primitive_handler
from cotan.toolkit.implicit._trace import RULES, use_implicit_args, warn_materialized
from cotan.tree_util import tree_flatten, tree_leaves, tree_map, tree_structure

# These are linear in any one of their operands.
_LINEAR = """
broadcast_in_dim conv_general_dilated convert_element_type dot_general dynamic_slice gather reshape rev slice squeeze
transpose
""".split()


def _rule(*names: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _run(jaxpr: ClosedJaxpr, *args: Any) -> list[Any]:
    return use_implicit_args(lambda *values: jaxpr(*values))(*args)


@memoised
def _on_leaves(jaxpr: ClosedJaxpr, tree: Any, avals: Sequence[Any], handlers: int) -> tuple[ClosedJaxpr, Any]:
    types = [cotan.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type) for aval in avals]
    return cotan.make_jaxpr(lambda *leaves: _run(jaxpr, *tree.unflatten(leaves)), return_shape=True)(*types)


def _traced(jaxpr: ClosedJaxpr, args: Sequence[Any]) -> tuple[ClosedJaxpr, Any]:
    """The jaxpr as one on the leaves of `args`, and its results with types for leaves."""
    leaves, tree = tree_flatten(tuple(args))
    return _on_leaves(jaxpr, tree, list(map(cotan.typeof, leaves)), handler_count())


def _call_traced(jaxpr: ClosedJaxpr, args: Sequence[Any]) -> list[Any]:
    flat, results = _traced(jaxpr, args)
    return tree_structure(results).unflatten(flat(*tree_leaves(args)))


def _form(x: Any) -> Any:
    """What must be equal for two values to be results of one branch, or the carry of one loop."""
    leaves, tree = tree_flatten(x)
    return tree, [(cotan.typeof(leaf).shape, cotan.typeof(leaf).dtype) for leaf in leaves]


def _dense(x: Any, reason: str) -> Any:
    if is_implicit(x):
        warn_materialized(x, reason)
    return materialize_nested(x)


@_rule("jit", "remat2")
def _call(primitive: Primitive, *args: Any, jaxpr: ClosedJaxpr, **params: Any) -> list[Any]:
    flat, results = _traced(jaxpr, args)
    return tree_structure(results).unflatten(primitive.bind(*tree_leaves(args), jaxpr=flat, **params))


@_rule("stop_gradient", "copy", "name")
def _leaf_by_leaf(primitive: Primitive, x: Any, **params: Any) -> Any:
    return tree_map(lambda leaf: primitive.bind(leaf, **params), x)


@_rule("optimization_barrier")
def _barrier(primitive: Primitive, *args: Any) -> Any:
    return lax.optimization_barrier(args)


@_rule("split", "unstack")
def _as_slices(primitive: Any, x: Any, **params: Any) -> Any:
    return use_implicit_args(primitive.expand)(x, **params)


@_rule("cond")
def _cond(primitive: Primitive, index: Any, *args: Any, branches: Sequence[ClosedJaxpr]) -> list[Any]:
    forms = zip(*[map(_form, _traced(branch, args)[1]) for branch in branches])
    agreed = [all(form == first for form in others) for first, *others in forms]

    def run(branch: ClosedJaxpr) -> list[Any]:
        results = _call_traced(branch, args)
        return [x if same else _dense(x, "Only some branches give") for x, same in zip(results, agreed)]

    return lax.switch(materialize_nested(index), [functools.partial(run, branch) for branch in branches])


def _steady(body: ClosedJaxpr, consts: list[Any], carry: list[Any], rows: list[Any]) -> list[Any]:
    """A loop's first carry, materialised wherever a step would change its form."""
    while any(map(is_implicit, carry)):
        after = _traced(body, consts + carry + rows)[1]
        changed = [is_implicit(old) and _form(old) != _form(new) for old, new in zip(carry, after)]
        if not any(changed):
            break
        carry = [_dense(x, "A loop changes the form of") if flag else x for x, flag in zip(carry, changed)]
    return carry


def _like_carry(old: Sequence[Any], new: Sequence[Any]) -> list[Any]:
    return [x if is_implicit(before) else _dense(x, "A plain carry becomes") for before, x in zip(old, new)]


@_rule("while")
def _while(_: Primitive, *args: Any, cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, body_nconsts: int) -> Any:
    cond_consts, consts, start = split_list(args, cond_nconsts, body_nconsts)
    return lax.while_loop(
        lambda carry: materialize_nested(_call_traced(cond_jaxpr, cond_consts + carry)[0]),
        lambda carry: _like_carry(carry, _call_traced(body_jaxpr, consts + carry)),
        _steady(body_jaxpr, consts, start, []),
    )


def _stacked(x: Any) -> Any:
    """`x` described as one of its rows, if slicing every leaf is sure to slice the array; and otherwise None."""
    if not is_implicit(x):
        return x
    if not tree_leaves(x):
        return None
    stack = x if vars(x).get("shape") is None else x._with(shape=x.shape[1:])
    try:
        by_rows = cotan.make_jaxpr(cotan.vmap(materialize_nested))(stack)
    except (TypeError, ValueError, IndexError):
        return None
    whole = cotan.make_jaxpr(materialize_nested)(x)
    return stack if not whole.consts and str(by_rows) == str(whole) else None


@_rule("scan")
def _scan(_: Primitive, *args: Any, jaxpr: Any, num_consts: int, num_carry: int, length: int, **params: Any) -> Any:
    consts, start, xs = split_list(args, num_consts, num_carry)
    stacks = list(map(_stacked, xs))
    scanned = lax.iota("int32", length), stacks

    def rows(number: Any, slices: list[Any]) -> list[Any]:
        row_of = use_implicit_args(lambda x: lax.dynamic_index_in_dim(x, number, 0, keepdims=False))
        return [row_of(x) if part is None else part for x, part in zip(xs, slices)]

    def step(carry: list[Any], inputs: Any) -> Any:
        new, ys = split_list(_call_traced(jaxpr, consts + carry + rows(*inputs)), num_carry)
        return _like_carry(carry, new), [_dense(y, "A scan stacks") for y in ys]

    if any(map(is_implicit, start)):
        one = tree_map(lambda x: cotan.ShapeDtypeStruct(x.shape[1:], x.dtype), scanned)
        start = _steady(jaxpr, consts, start, cotan.eval_shape(rows, *one))
    carry, ys = lax.scan(step, start, scanned, reverse=params["reverse"], unroll=params["unroll"])
    return carry + ys


@dataclasses.dataclass(eq=False)
class _Tangent(ImplicitArray):
    """The tangent of the implicit array `tree.unflatten(leaves)`. In `tangents`, None is zero."""

    leaves: list[Any]
    tangents: list[Any]
    tree: Any = aux_field()

    warn_on_materialize = False

    def pushed(self, function: Callable[[Any], Any]) -> Any:
        """The tangent of `function(array)`."""
        trees = []

        def flat(*leaves: Any) -> list[Any]:
            results, tree = tree_flatten(function(self.tree.unflatten(leaves)))
            trees.append(tree)
            return results

        given = [ad.Zero.from_primal_value(x) if t is None else t for x, t in zip(self.leaves, self.tangents)]
        results, tangents = ad.jvp_flat(flat, self.leaves, given)
        return ad.instantiate_zeros(_tangent_of(trees[0].unflatten(results), tangents))

    def materialize(self) -> Any:
        return self.pushed(materialize_nested)


def _tangent_of(x: Any, tangents: Sequence[Any]) -> Any:
    """The tangent of any kind of array, from those of its leaves."""
    if not is_implicit(x):
        return tangents[0]
    given = [None if type(t) is ad.Zero else t for t in tangents]
    if all(t is None for t in given):
        return ad.Zero(x._type().to_tangent_aval())
    leaves, tree = tree_flatten(x)
    return _Tangent(leaves, given, tree, shape=x.shape, dtype=x.dtype)


@primitive_handler(_LINEAR, precedence=1)
def _linear_in_tangent(primitive: Primitive, *args: Any, **params: Any) -> Any:
    found = [position for position, x in enumerate(args) if isinstance(x, _Tangent)]
    if len(found) != 1:
        return NotImplemented
    before, (tangent,), after = split_list(args, found[0], 1)
    return tangent.pushed(lambda x: use_implicit_args(primitive.bind)(*before, x, *after, **params))


@_rule("custom_jvp_call")
def _custom_jvp(primitive: Primitive, *args: Any, call_jaxpr: ClosedJaxpr, rule: Any, **params: Any) -> list[Any]:
    leaves, tree = tree_flatten(args)

    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        values, remaining = tree.unflatten(primals), iter(tangents)
        given = [_tangent_of(x, [next(remaining) for _ in tree_leaves(x)]) for x in values]
        return materialize_nested(use_implicit_args(rule.function)(values, given))

    return primitive.bind(*leaves, subfuns=(_flat_function(call_jaxpr, tree), ForwardRule(jvp, rule.name)))


@_rule("custom_vjp_call")
def _custom_vjp(primitive: Primitive, *args: Any, call_jaxpr: ClosedJaxpr, rule: Any, **params: Any) -> list[Any]:
    leaves, tree = tree_flatten(args)

    def forward(primals: Sequence[Any], perturbed: Sequence[bool]) -> Any:
        values, flags = tree.unflatten(primals), list(map(tree_leaves, tree.unflatten(perturbed)))
        outputs, residuals, backward = use_implicit_args(rule.function)(values, tuple(map(any, flags)))
        saved, saved_tree = tree_flatten((residuals, [x if is_implicit(x) else None for x in values]))

        def pull_back(saved: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
            residuals, arrays = saved_tree.unflatten(saved)
            found = materialize_nested(use_implicit_args(backward)(residuals, cotangents))
            return [part for each in zip(arrays, flags, found) for part in _leaf_cotangents(*each)]

        return materialize_nested(outputs), saved, pull_back

    return primitive.bind(*leaves, subfuns=(_flat_function(call_jaxpr, tree), ReverseRule(forward, rule.name)))


def _flat_function(jaxpr: ClosedJaxpr, tree: Any) -> FlatFunction:
    return FlatFunction(lambda *leaves: materialize_nested(_call_traced(jaxpr, tree.unflatten(leaves))))


def _leaf_cotangents(x: Any, perturbed: Sequence[bool], cotangent: Any) -> list[Any]:
    """The cotangents of an implicit array's leaves, from that of the array. `x` is None for a plain array."""
    if x is None:
        return [cotangent]
    leaves, tree = tree_flatten(x)
    zeros = [ad.Zero.from_primal_value(leaf) for leaf in leaves]
    if type(cotangent) is ad.Zero or not any(perturbed):
        return zeros
    found = _pull_back(leaves, cotangent, tree, tuple(perturbed))
    return merge(perturbed, [zero for zero, flag in zip(zeros, perturbed) if not flag], found)


@functools.partial(cotan.jit, static_argnums=(2, 3))  # so that the array itself, which is not needed, is not computed
def _pull_back(leaves: list[Any], cotangent: Any, tree: Any, perturbed: tuple[bool, ...]) -> Any:
    fixed = [x for x, flag in zip(leaves, perturbed) if not flag]

    def dense(*varied: Any) -> Any:
        return materialize_nested(tree.unflatten(merge(perturbed, fixed, varied)))

    return cotan.vjp(dense, *select(perturbed, leaves))[1](cotangent)
