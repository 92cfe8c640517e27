"""Private JAX names that libraries touch, written on Cotan's core."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np

import cotan
from cotan._core import devices, tree
from cotan._core.array import ArrayImpl, to_array
from cotan._core.trace import eval_trace, state

# The release whose behaviour Cotan follows.
__version__ = "0.10.2"
__version_info__ = (0, 10, 2)

Out = TypeVar("Out")
_registry = tree.registry
pjit = cotan.jit
global_state = SimpleNamespace(process_id=0, num_processes=1, client=None)


def trace_state_clean() -> bool:
    """Whether no transformation is running."""
    return state.trace is eval_trace and not state.axes


def wait_for_tokens() -> None:
    """Wait for the effects of calls that have returned."""
    cotan.effects_barrier()


def prefix_errors(prefix_tree: Any, full_tree: Any) -> list[Callable[[str], ValueError]]:
    """For each place where one tree fails to be a prefix of another, a function from the first's name to an error."""
    errors: list[Callable[[str], ValueError]] = []
    pending = [("", prefix_tree, full_tree)]
    while pending:
        path, prefix, full = pending.pop()
        if (handler := tree.handler_for(type(prefix))) is None:
            continue
        children, data = tree.children_with_keys(prefix, handler)
        others = tree.children_with_keys(full, handler) if type(full) is type(prefix) else None
        if others is None or others[1] != data or len(others[0]) != len(children):
            errors.append(functools.partial(_prefix_error, path, prefix, full))
        else:
            pending += reversed([(f"{path}{key}", x, y) for (key, x), (_, y) in zip(children, others[0])])
    return errors


def _prefix_error(path: str, prefix: Any, full: Any, name: str) -> ValueError:
    structures = tree.tree_structure(prefix), tree.tree_structure(full)
    return ValueError(f"{name}{path} has the structure {structures[0]}, which is not a prefix of {structures[1]}.")


class _StartedBackends(Mapping[str, Any]):
    """The back ends whose devices have been counted, so that it is too late to ask for more."""

    def _started(self) -> dict[str, Any]:
        return cotan.extend.backend.backends() if devices._cpu_devices.cache_info().currsize else {}

    def __getitem__(self, platform: str) -> Any:
        return self._started()[platform]

    def __iter__(self) -> Iterator[str]:
        return iter(self._started())

    def __len__(self) -> int:
        return len(self._started())


_backends = _StartedBackends()


def _reconstruct_array(make: Callable[..., np.ndarray], args: Any, contents: Any, details: Mapping[str, Any]) -> Any:
    """What a pickle that JAX wrote calls to get an array back."""
    value = make(*args)
    value.__setstate__(contents)
    array = to_array(value)
    return ArrayImpl(array.aval.update(weak_type=details["weak_type"]), array._numpy())


def emit_python_callback(
    ctx: Any,
    callback: Callable[..., Sequence[Any]],
    token: Any,
    operands: Sequence[Any],
    operand_avals: Sequence[Any],
    result_avals: Sequence[Any],
    *,
    has_side_effect: bool,
    **placement: Any,
) -> tuple[Sequence[Any], Any, Any]:
    """In a lowering rule, call Python when the program runs. Gives the results, the token and what to keep alive."""
    call = cotan.experimental.io_callback if has_side_effect else cotan.pure_callback
    return call(callback, list(result_avals), *operands), token, callback
