"""Errors as values: `checkify(f)` returns what went wrong in `f` beside its result, so it composes with everything."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cotan import lax
from cotan._core import dtypes
from cotan._core.array import ArrayImpl, is_array_like, scalar, scalar_like, to_array, typeof
from cotan._core.avals import ShapedArray
from cotan._core.jaxpr import ClosedJaxpr, JaxprEqn, all_equations, jaxprs_in_params
from cotan._core.lists import split_list
from cotan._core.sharding import PartitionSpec
from cotan._core.source import Source, user_source, with_user_line
from cotan._core.staging import DebugInfo, trace_to_jaxpr
from cotan._core.trace import Tracer, state
from cotan._core.tree import register_pytree_node, tree_flatten, tree_leaves, tree_map
from cotan.lax._call import jit_p
from cotan.lax._checks import Assertion, any_nan, first_true
from cotan.lax._dynamic import dynamic_index_in_dim
from cotan.lax._lanes import any_lane, select_lanes
from cotan.lax._out_of_bounds import stray_indices
from cotan.lax._refs import Cell, get_p, swap_p
from cotan.lax._replay import DeepInterpreter

__all__ = [
    "Error",
    "ErrorCategory",
    "JaxRuntimeError",
    "all_checks",
    "automatic_checks",
    "check",
    "check_error",
    "checkify",
    "debug_check",
    "div_checks",
    "float_checks",
    "index_checks",
    "init_error",
    "nan_checks",
    "user_checks",
]

_CODE = ShapedArray((), dtypes.int32)
# These only move or choose elements, so a NaN that comes out of one was made elsewhere or put there on purpose.
_MOVING = frozenset(
    "broadcast_in_dim concatenate convert_element_type copy dynamic_slice dynamic_update_slice gather pad reshape rev "
    "scatter select_n slice split squeeze stack stop_gradient strided_view transpose active_lanes get".split()
)


class JaxRuntimeError(ValueError):
    """A check failed."""


class JaxException(Exception):
    """What an `Error` holds. Each subclass is a category that `checkify` can be asked to look for."""


class FailedCheckError(JaxException):
    """A call to `check` failed."""


class NaNError(JaxException):
    """An operation gave NaN."""


class DivisionByZeroError(JaxException):
    """A divisor was zero."""


class OOBError(JaxException):
    """An index was out of bounds."""


ErrorCategory = type[JaxException]
user_checks = frozenset({FailedCheckError})
nan_checks = frozenset({NaNError})
div_checks = frozenset({DivisionByZeroError})
index_checks = frozenset({OOBError})
float_checks = nan_checks | div_checks
automatic_checks = float_checks | index_checks
all_checks = automatic_checks | user_checks


class _Site(NamedTuple):
    """One place where a check can fail. Its message is a format for the values that `arguments` puts together."""

    category: ErrorCategory
    message: str
    arguments: Any  # the structure of (args, kwargs)
    source: Source | None


def _site(category: ErrorCategory, message: str, /, *args: Any, **kwargs: Any) -> tuple[_Site, list[Any]]:
    values, arguments = tree_flatten((args, kwargs))
    return _Site(category, message, arguments, state.source or user_source()), values


def _by_site(sites: Sequence[_Site], values: Sequence[Any]) -> list[list[Any]]:
    return split_list(values, *[site.arguments.num_leaves for site in sites])[:-1]


class Error:
    """The first check that failed, if any did. It is a pytree of arrays, so any transformation can return it."""

    def __init__(self, sites: tuple[_Site, ...], code: Any, values: Sequence[Any]) -> None:
        # The code counts sites from one. Without sites it is None, so that the pytree is empty.
        self._sites, self._code, self._values = sites, code, list(values)

    def _failure(self, index: tuple[int, ...]) -> JaxException:
        number = int(np.asarray(self._code)[index]) - 1
        site, values = self._sites[number], _by_site(self._sites, self._values)[number]
        args, kwargs = site.arguments.unflatten(to_array(x)[index] for x in values)
        failure = site.category(site.message.format(*args, **kwargs))
        if site.source is not None:
            failure.add_note(f"At {site.source}.")
        return failure

    def get_exception(self) -> JaxException | None:
        """The failure as an exception, or None. After `vmap` its message has a line for each example that failed."""
        places = [] if self._code is None else [tuple(index) for index in np.argwhere(np.asarray(self._code))]
        failures = list(map(self._failure, places))
        if not failures or places == [()]:
            return failures[0] if failures else None
        lines = [f"at mapped index {', '.join(map(str, index))}: {failure}" for index, failure in zip(places, failures)]
        failures[0].args = ("\n".join(lines),)
        return failures[0]

    def get(self) -> str | None:
        """The message of the failure, or None."""
        failure = self.get_exception()
        return None if failure is None else str(failure)

    def throw(self) -> None:
        """Raise `JaxRuntimeError` if a check failed."""
        check_error(self)

    def __str__(self) -> str:
        return f"Error({self.get()})"


register_pytree_node(Error, lambda x: ((x._code, x._values), x._sites), lambda sites, parts: Error(sites, *parts))
init_error = Error((), None, ())


def _raise_failure(error: Error) -> None:
    if (failure := error.get_exception()) is not None:
        raise JaxRuntimeError(str(failure)) from failure


class Check(Assertion):
    """The inputs are an `Error`'s code and values."""

    def evaluate(self, code: Any, *values: Any, sites: tuple[_Site, ...], debug: bool) -> list[Any]:
        if not debug:
            _raise_failure(Error(sites, code, values))
        return []

    def expand(self, *args: Any, sites: tuple[_Site, ...], debug: bool) -> list[Any]:
        if debug:
            return []
        raise ValueError(
            "Cannot abstractly evaluate a checkify.check which was not functionalized. The check "
            f"at {sites[0].source} is inside a jit or a loop; wrap that in checkify.checkify."
        )


check_p = Check("check")


def _check(pred: Any, msg: str, args: Sequence[Any], kwargs: dict[str, Any], debug: bool) -> None:
    if not is_array_like(pred) or typeof(pred).shape or typeof(pred).kind != "b":
        raise TypeError(with_user_line(f"check takes a scalar pred as argument, got {pred!r:.200}. Try jnp.all."))
    site, values = _site(FailedCheckError, msg + " (`check` failed)", *args, **kwargs)
    for x in values:
        if not is_array_like(x):
            raise TypeError(
                with_user_line(
                    f"Formatting arguments to checkify.check need to be PyTrees of arrays, but got {x!r:.200}."
                )
            )
    code = lax.select(to_array(pred), scalar(0, _CODE), scalar(1, _CODE))
    check_p.bind(code, *values, sites=(site,), debug=debug)


def check(pred: Any, msg: str, *fmt_args: Any, debug: bool = False, **fmt_kwargs: Any) -> None:
    """Assert that a scalar boolean is true. The message is a format for the other arguments, which may be traced.

    Eagerly a failure raises at once. Inside `jit` or a loop, an enclosing `checkify` must turn it into a value.
    """
    _check(pred, msg, fmt_args, fmt_kwargs, debug)


def debug_check(pred: Any, msg: str, *fmt_args: Any, **fmt_kwargs: Any) -> None:
    """A `check` that does nothing outside `checkify`."""
    _check(pred, msg, fmt_args, fmt_kwargs, True)


def check_error(error: Error) -> None:
    """Act as a failed `check` if `error` holds one: raise it, or hand it to an enclosing `checkify`."""
    if not isinstance(error, Error):
        raise TypeError(with_user_line(f"check_error takes an Error as argument, got type {type(error)} instead."))
    arrays = tree_leaves(error)
    if not any(isinstance(x, Tracer) for x in arrays) and not state.trace.staging:
        _raise_failure(error)
    elif arrays and typeof(error._code).size:
        if lanes := typeof(error._code).ndim:
            rows = [lax.reshape(x, (typeof(error._code).size, *typeof(x).shape[lanes:])) for x in arrays]
            first = first_true(lax.ne(rows[0], scalar(0, _CODE)))
            arrays = [dynamic_index_in_dim(x, first, 0, False) for x in rows]
        check_p.bind(*arrays, sites=error._sites, debug=False)


def _no_results(function: Callable[..., None], *args: Any) -> list[Any]:
    function(*args)
    return []


class _Checker(DeepInterpreter):
    """Keeps the error in references, which loops and branches carry by themselves."""

    def __init__(self, enabled: frozenset[ErrorCategory]) -> None:
        self.enabled, self.home = enabled, state.trace.main
        self.code = Cell(scalar(0, _CODE))
        self.sites: list[_Site] = []
        self.cells: list[Cell] = []

    def record(self, failed: Any, site: _Site, values: Sequence[Any]) -> None:
        if site.category not in self.enabled:
            return
        self.sites.append(site)
        code = get_p.bind(self.code)
        first = lax.bitwise_and(failed, lax.eq(code, scalar(0, _CODE)))
        swap_p.bind(self.code, lax.select(first, scalar(len(self.sites), _CODE), code))
        for x in values:
            aval = typeof(x)
            self.cells.append(cell := Cell(ArrayImpl(aval, np.zeros(aval.shape, aval.storage))))
            cell._home = self.home
            swap_p.bind(cell, select_lanes(first, x, get_p.bind(cell)))

    def _on_each_device(self, inputs: list[Any], jaxpr: ClosedJaxpr, manual_axes: Any, **params: Any) -> list[Any]:
        """A `shard_map` whose devices each keep an error of their own. The first of those counts."""
        from cotan._transforms.shard_map import shard_map

        def body(*blocks: Any) -> tuple[Error, tuple[Any, ...]]:
            error, outputs = checkify(jaxpr, self.enabled)(*blocks)
            return tree_map(lambda x: lax.expand_dims(x, (0,)), error), tuple(outputs)

        params["out_specs"] = PartitionSpec(manual_axes), params["out_specs"]
        error, outputs = shard_map(body, axis_names=manual_axes, **params)(*inputs)
        self.run(ClosedJaxpr(*trace_to_jaxpr(lambda: _no_results(check_error, error), [])), [])
        return list(outputs)

    def apply(self, eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        primitive = eqn.primitive
        if primitive.name == "shard_map":
            return self._on_each_device(inputs, **eqn.params)
        if primitive is check_p:
            sites = eqn.params["sites"]
            for number, (site, values) in enumerate(zip(sites, _by_site(sites, inputs[1:])), 1):
                self.record(lax.eq(inputs[0], scalar(number, _CODE)), site, values)
            return []
        inner = [found for jaxpr in jaxprs_in_params(eqn.params) for found in all_equations(jaxpr)]
        # Looking inside a custom call would lose its derivative, so only a user's check is a reason to.
        transparent = primitive in (jit_p, lax.scan_p, lax.while_p, lax.cond_p) or primitive.name == "remat2"
        if (transparent and self.enabled - user_checks) or any(found.primitive is check_p for found in inner):
            return self.enter(eqn, inputs)
        if OOBError in self.enabled:
            for axis, stray, index in stray_indices(primitive, inputs, eqn.params):
                shape = typeof(inputs[0]).shape
                place = f"index {{}} is out of bounds for axis {axis} with size {shape[axis]}. "
                self.record(
                    stray, *_site(OOBError, f"out-of-bounds indexing for array of shape {shape}: {place}", index)
                )
        if DivisionByZeroError in self.enabled and primitive is lax.div_p:
            zero = any_lane(lax.eq(inputs[1], scalar_like(inputs[1], 0)))
            self.record(zero, *_site(DivisionByZeroError, "division by zero"))
        outputs = self.bind(eqn, inputs)
        if NaNError in self.enabled and primitive.name not in _MOVING:
            for x in outputs:
                if typeof(x).kind in "fc":
                    self.record(any_nan(x), *_site(NaNError, f"nan generated by primitive: {primitive.name}."))
        return outputs

    def error(self) -> Error:
        values = [cell._load() for cell in self.cells]
        return Error(tuple(self.sites), self.code._load(), values) if self.sites else init_error


def checkify(f: Callable[..., Any], errors: frozenset[ErrorCategory] = user_checks) -> Callable[..., tuple[Error, Any]]:
    """A function that gives `(error, f's result)`, where `error` holds the first failure of the kinds in `errors`.

    `user_checks` are calls to `check`. `nan_checks`, `div_checks` and `index_checks` need no change to `f`.
    """

    @functools.wraps(f, updated=())
    def checked(*args: Any, **kwargs: Any) -> tuple[Error, Any]:
        out_trees = []

        def flat() -> list[Any]:
            outputs, out_tree = tree_flatten(f(*args, **kwargs))
            out_trees.append(out_tree)
            return outputs

        jaxpr = ClosedJaxpr(*trace_to_jaxpr(flat, [], DebugInfo("checkify", f)))
        checker = _Checker(frozenset(errors))
        outputs = checker.run(jaxpr, [])
        return checker.error(), out_trees[0].unflatten(outputs)

    return checked
