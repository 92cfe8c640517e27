"""`checkpoint`, and a way to see what a gradient stores."""

import functools
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from cotan._core import errors
from cotan._core.array import typeof
from cotan._core.caches import remember
from cotan._core.config import settings
from cotan._core.jaxpr import Literal
from cotan._core.source import with_user_line
from cotan._core.staging import trace_to_jaxpr
from cotan._core.trace import state
from cotan._core.tree import tree_flatten, tree_leaves, tree_map
from cotan._core.typing import PyTree
from cotan._transforms import jit_arguments
from cotan._transforms.autodiff import as_argnums, linearize
from cotan._transforms.boundary import check_callable, transformed
from cotan.interpreters._tracing import trace_tree
from cotan.lax._remat import Policy, name_p, remat_p

_MAX_TRACES = 256  # for one function
# A repeated layer is traced, differentiated and split once.
traces: "weakref.WeakKeyDictionary[Any, dict[Any, Any]]" = weakref.WeakKeyDictionary()


def _traced(fun: Callable[..., Any], dynamic: Any, statics: dict[Any, Any]) -> tuple[Any, ...]:
    """The jaxpr of one call, its flat arguments with what it closed over first, and its result's structure."""
    leaves, in_tree, avals = jit_arguments.flatten_arguments(fun, dynamic)
    known = traces.setdefault(fun, {}) if type(fun) is types.FunctionType else {}
    key: Any = (in_tree, avals, *statics.items(), *map(jit_arguments.classes_of, statics.values()))
    key += (settings.key, state.axes)
    try:
        hash(key)
    except TypeError:  # unlike jit's, these static arguments may be anything
        known, key = {}, None
    if (found := known.get(key)) is not None:
        jaxpr, out_tree = found
        return jaxpr, leaves, out_tree

    @functools.wraps(fun, updated=())
    def with_statics(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        named = {name: x for name, x in statics.items() if type(name) is str}
        return fun(*[statics.get(position, x) for position, x in enumerate(args)], **kwargs | named)

    try:
        jaxpr, captured, out_tree = trace_tree(with_statics, in_tree, avals, "checkpoint")
    except errors.ConcretizationTypeError as error:
        error.add_note("jax.checkpoint traces its function, and has a static_argnums parameter of its own.")
        raise
    if not captured:
        remember(known, key, (jaxpr, out_tree), _MAX_TRACES)
    return jaxpr, [*captured, *leaves], out_tree


def checkpoint(
    fun: Callable[..., Any],
    *,
    prevent_cse: bool | Sequence[bool] = True,
    policy: Policy | None = None,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Iterable[str] = (),
    concrete: bool = False,
) -> Callable[..., Any]:
    """`fun`, computed again in the backward pass so that its intermediate values need not be stored.

    `policy`, from `checkpoint_policies`, allows some of them to be stored after all. `prevent_cse=False` lets the
    compiler merge the two computations where it can, which costs no memory inside `scan`.
    """
    check_callable(fun)
    if concrete:
        raise NotImplementedError("The 'concrete' option of checkpoint is gone. Use static_argnums instead.")
    positions = as_argnums(static_argnums)
    positions = (positions,) if isinstance(positions, int) else positions
    names = {static_argnames} if isinstance(static_argnames, str) else set(static_argnames)
    by_name = jit_arguments.Selection(fun, "static", None, names)
    params = {"prevent_cse": any(tree_leaves(prevent_cse)), "differentiated": False, "policy": policy}

    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        if not all(-len(args) <= position < len(args) for position in positions):
            raise ValueError(
                with_user_line(
                    f"the `static_argnums` argument to `jax.checkpoint` can only take integer values in "
                    f"[-len(args), len(args)), but got {positions} for {len(args)} positional arguments."
                )
            )
        places: list[Any] = [position % len(args) for position in positions] + by_name.places(args, kwargs)
        statics = {place: args[place] if type(place) is int else kwargs[place] for place in places}
        dynamic_args = tuple(None if position in statics else x for position, x in enumerate(args))
        dynamic_kwargs = {name: x for name, x in kwargs.items() if name not in statics}
        jaxpr, inputs, out_tree = _traced(fun, (dynamic_args, dynamic_kwargs), statics)
        return out_tree.unflatten(remat_p.bind(*inputs, jaxpr=jaxpr, **params))

    return transformed(fun, checkpointed, "The checkpointed version")


def remat(
    fun: Callable[..., Any],
    *,
    prevent_cse: bool | Sequence[bool] = True,
    policy: Policy | None = None,
    static_argnums: int | Sequence[int] = (),
    concrete: bool = False,
) -> Callable[..., Any]:
    """The older name of `checkpoint`, which lacks its `static_argnames`."""
    return checkpoint(fun, prevent_cse=prevent_cse, policy=policy, static_argnums=static_argnums, concrete=concrete)


def checkpoint_name(x: PyTree, name: str) -> PyTree:
    """`x`, labelled for policies such as `save_only_these_names`."""
    return tree_map(lambda leaf: name_p.bind(leaf, name=name), x)


def saved_residuals(f: Callable[..., Any], *args: Any, **kwargs: Any) -> list[tuple[Any, str]]:
    """The type of each value that the derivative of `f` at these arguments stores, and where it comes from."""
    leaves, in_tree = tree_flatten((args, kwargs))

    def flat(*inputs: Any) -> Any:
        args, kwargs = in_tree.unflatten(inputs)
        return f(*args, **kwargs)

    jaxpr, _ = trace_to_jaxpr(lambda *inputs: tree_leaves(linearize(flat, *inputs)[1]), [typeof(x) for x in leaves])
    origins = dict.fromkeys(jaxpr.constvars, "from a constant")
    names = jit_arguments.leaf_names(f, in_tree)
    origins.update((var, f"from the argument {name}") for var, name in zip(jaxpr.invars, names))
    for eqn in jaxpr.eqns:
        what = f"output of {eqn.primitive.name}"
        if eqn.primitive is name_p:
            what = f"named {eqn.params['name']!r}"
        elif eqn.primitive.name == "jit":
            what = f"output of jitted function {eqn.params['name']!r}"
        origins.update((var, f"{what} from {eqn.source_info}") for var in eqn.outvars)
    stored = set(jaxpr.outvars)
    literals = [(atom.aval, "from a literal") for atom in jaxpr.outvars if type(atom) is Literal]
    return literals + [(var.aval, origin) for var, origin in origins.items() if var in stored]


def print_saved_residuals(f: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Print a line for each value that the gradient of `f` at these arguments stores for its backward pass."""
    for aval, origin in saved_residuals(f, *args, **kwargs):
        print(aval.str_short(short_dtypes=True), origin)
