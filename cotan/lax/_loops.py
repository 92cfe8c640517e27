"""Loops written on `scan` and `while_loop`, and the parallel prefix scan."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from cotan._core import dtypes
from cotan._core.array import scalar_like, to_array
from cotan._core.avals import canonicalize_axis, mapped_aval
from cotan._core.config import settings
from cotan._core.sizes import at_most, is_symbolic, max_dim
from cotan._core.source import with_user_line
from cotan._core.trace import Tracer, concrete_value
from cotan._core.tree import LEAF, PyTreeDef, leaf_paths, tree_flatten, tree_map, treedef_tuple
from cotan._core.typing import PyTree
from cotan.interpreters import batching
from cotan.interpreters._tracing import flatten_arrays
from cotan.lax import _bodies as bodies
from cotan.lax._arithmetic import add
from cotan.lax._convert import convert_element_type
from cotan.lax._logic import lt
from cotan.lax._scan import bind_scan, scan, scan_length, unroll_factor
from cotan.lax._shapes import expand_dims, reshape, rev, squeeze
from cotan.lax._slicing import concatenate, slice_in_dim, stack
from cotan.lax._while import run_while

__all__ = ["associative_scan", "fori_loop", "map"]


def _counted_step(body_fun: Callable[..., Any], i: Any, upper: Any, value: PyTree) -> tuple[Any, Any, PyTree]:
    return add(i, scalar_like(i, 1)), upper, body_fun(i, value)


def _below(i: Any, upper: Any, value: PyTree) -> Any:
    return lt(i, upper)


def _bounds(lower: Any, upper: Any) -> tuple[Any, Any]:
    """The bounds of a `fori_loop` as scalars of one dtype."""
    lower, upper = to_array(lower), to_array(upper)
    if lower.shape or upper.shape:
        raise TypeError(
            with_user_line(f"fori_loop: the bounds must be scalars, but got {lower.aval} and {upper.aval}.")
        )
    if lower.dtype == upper.dtype:
        return lower, upper
    if lower.aval.kind in "iu" and upper.aval.kind in "iu" and (lower.weak_type or upper.weak_type):
        dtype = upper.dtype if lower.weak_type else lower.dtype
        return convert_element_type(lower, dtype), convert_element_type(upper, dtype)
    raise TypeError(
        with_user_line(
            f"lower and upper arguments to fori_loop must have equal types, got {lower.dtype} and {upper.dtype}. "
            "Convert one with `.astype`."
        )
    )


def _counted_bounds(lower: Any, upper: Any) -> tuple[Any, Any, Any]:
    """`_bounds`, and the number of steps if that is known. Concrete bounds of any dtype count as `int` of them do."""
    is_concrete = not any(isinstance(x, Tracer) or is_symbolic(x) for x in (lower, upper))
    known = concrete_value(lower), concrete_value(upper)
    lower, upper = _bounds(lower, upper)
    if any(x is None for x in known) or not (is_concrete or lower.aval.kind in "iu"):
        return lower, upper, None
    first, last = (x if is_symbolic(x) else int(x) for x in known)
    if is_concrete and max(abs(first), abs(last)) <= np.iinfo(dtypes.default_int()).max:
        lower, upper = to_array(first), to_array(last)
    return lower, upper, max_dim(last - first, 0)


def fori_loop(
    lower: Any, upper: Any, body_fun: Callable[[Any, Any], Any], init_val: PyTree, *, unroll: int | bool | None = None
) -> Any:
    """Run `value = body_fun(i, value)` for each `i` from `lower` up to `upper`, and give the last value.

    The bounds may be traced, unless `unroll` is given. Either way the loop can be differentiated in both modes.
    Concrete bounds are truncated to integers. With traced ones, `i` has their dtype.
    """
    bodies.require_callable("fori_loop", body_fun=body_fun)
    lower, upper, length = _counted_bounds(lower, upper)
    if length is None and unroll not in (None, False, 1):
        raise ValueError(
            with_user_line("Can only use `unroll` in `fori_loop` if the loop bounds are statically known.")
        )
    carry, value_tree = flatten_arrays(init_val)
    if settings.jax_disable_jit and length is not None:
        value = value_tree.unflatten(carry)
        for _ in range(length):
            lower, upper, value = _counted_step(body_fun, lower, upper, value)
        return value
    in_tree = treedef_tuple([LEAF, LEAF, value_tree])

    def trace(avals: list[Any]) -> tuple[bodies.Body, PyTreeDef]:
        body = bodies.trace_body("fori_loop", body_fun, in_tree, avals, _counted_step)
        return body, body.out_tree

    def paths(_: PyTreeDef) -> list[str]:
        return ["", "", *leaf_paths(value_tree)]

    body, carry = bodies.trace_loop_body("fori_loop", body_fun, [lower, upper, *carry], in_tree, trace, paths)
    if length is None:
        results = run_while(bodies.trace_body("fori_loop", _below, in_tree, [x.aval for x in carry]), body, carry)
    else:
        unroll = 1 if unroll is None else unroll_factor(unroll, length)
        results = bind_scan(body.jaxpr, body.consts, carry, [], length, unroll=unroll)
    return value_tree.unflatten(results[2:])


def _vectorised(f: Callable[[Any], Any], xs: PyTree) -> PyTree:
    leaves, in_tree = tree_flatten(xs)
    size, out_trees = leaves[0].shape[0], []

    def flat(*args: Any) -> list[Any]:
        outputs, out_tree = flatten_arrays(f(in_tree.unflatten(args)))
        out_trees.append(out_tree)
        return outputs

    outputs, dims = batching.batch_flat(flat, batching.AxisData(None, size), leaves, [0] * len(leaves))
    return out_trees[0].unflatten([batching.bdim_at_front(x, dim, size) for x, dim in zip(outputs, dims)])


def _map_slices(f: Callable[[Any], Any], xs: list[Any], xs_tree: PyTreeDef, adapter: Callable[..., Any]) -> PyTree:
    length = xs[0].shape[0]
    if settings.jax_disable_jit:
        return scan(lambda _, x: (None, adapter(f, x)), None, xs_tree.unflatten(xs))[1]
    body = bodies.trace_body("map", f, treedef_tuple([xs_tree]), [mapped_aval(length, 0, x.aval) for x in xs], adapter)
    return body.out_tree.unflatten(bind_scan(body.jaxpr, body.consts, [], xs, length))


def map(f: Callable[[Any], Any], xs: PyTree, *, batch_size: int | None = None) -> Any:
    """Apply `f` to each slice of `xs` along the first axis, and stack the results.

    Unlike `vmap`, this holds the work of one slice at a time, or of `batch_size` slices (0 means all of them).
    """
    bodies.require_callable("map", f=f)
    leaves, xs_tree = flatten_arrays(xs)
    length = scan_length(leaves, xs_tree, None)
    if batch_size is None:
        return _map_slices(f, leaves, xs_tree, operator.call)
    if (batch_size := operator.index(batch_size)) < 0:
        raise ValueError(with_user_line(f"map: batch_size must not be negative, but got {batch_size}."))
    if not batch_size or at_most(length, batch_size):
        return _vectorised(f, xs_tree.unflatten(leaves))
    count = length // batch_size
    whole = count * batch_size
    batches = [reshape(slice_in_dim(x, 0, whole), (count, batch_size, *x.shape[1:])) for x in leaves]
    ys = tree_map(lambda y: reshape(y, (whole, *y.shape[2:])), _map_slices(f, batches, xs_tree, _vectorised))
    if whole == length:
        return ys
    rest = _vectorised(f, xs_tree.unflatten([slice_in_dim(x, whole, length) for x in leaves]))
    return tree_map(lambda *parts: concatenate(parts, 0), ys, rest)


def associative_scan(fn: Callable[[Any, Any], Any], elems: PyTree, reverse: bool = False, axis: int = 0) -> Any:
    """Every prefix of `elems` along `axis` (every suffix with `reverse`), combined by the associative function `fn`.

    `fn` gets whole runs of elements at once, and is called about twice for each doubling of their number.
    """
    bodies.require_callable("associative_scan", fn=fn)
    leaves, tree = flatten_arrays(elems)
    if not leaves:
        return elems
    axis = canonicalize_axis(axis, leaves[0].ndim)
    if any(x.shape[axis : axis + 1] != (leaves[0].shape[axis],) for x in leaves):
        shapes = [x.shape for x in leaves]
        raise ValueError(
            with_user_line(f"Array inputs to associative_scan must have the same size along axis {axis}, got {shapes}.")
        )

    def combine(earlier: list[Any], later: list[Any]) -> list[Any]:
        return [to_array(x) for x in tree.flatten_up_to(fn(tree.unflatten(earlier), tree.unflatten(later)))]

    def take(xs: list[Any], start: int, stop: int, stride: int = 1) -> list[Any]:
        return [slice_in_dim(x, start, stop, stride, axis) for x in xs]

    def join(*runs: list[Any]) -> list[Any]:
        return [concatenate(parts, axis) for parts in zip(*runs)]

    def prefixes(xs: list[Any], n: int) -> list[Any]:
        if n < 2:
            return xs
        # The prefixes of neighbouring pairs end at the odd positions. One more element gives each even position.
        half = n // 2
        odd = prefixes(combine(take(xs, 0, 2 * half, 2), take(xs, 1, n, 2)), half)
        even = take(xs, 0, 1)
        if n > 2:
            even = join(even, combine(take(odd, 0, (n - 1) // 2), take(xs, 2, n, 2)))
        pairs = [stack(pair, axis + 1) for pair in zip(take(even, 0, half), odd)]
        woven = [reshape(x, (*x.shape[:axis], 2 * half, *x.shape[axis + 2 :])) for x in pairs]
        return join(woven, take(even, half, half + 1)) if n % 2 else woven

    def oriented(xs: list[Any]) -> list[Any]:
        return [rev(x, (axis,)) for x in xs] if reverse else xs

    def one_by_one(xs: list[Any], n: int) -> list[Any]:
        def step(total: list[Any], items: list[Any]) -> tuple[list[Any], list[Any]]:
            total = combine(total, [expand_dims(x, (axis,)) for x in items])
            return total, [squeeze(x, (axis,)) for x in total]

        rest = scan(step, take(xs, 0, 1), [batching.moveaxis(x, axis, 0) for x in take(xs, 1, n)])[1]
        return join(take(xs, 0, 1), [batching.moveaxis(x, 0, axis) for x in rest])

    length = leaves[0].shape[axis]
    return tree.unflatten(oriented((one_by_one if is_symbolic(length) else prefixes)(oriented(leaves), length)))
