"""Running a jaxpr on concrete arrays: compile it once, take over donated memory, and let long calls run behind."""

import contextlib
import gc
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from cotan._backends import background
from cotan._backends.cpu import allocator
from cotan._backends.cpu.executable import Executable, Lowering
from cotan._core import config, errors, events, hooks
from cotan._core.array import ArrayImpl, to_array
from cotan._core.avals import same_type
from cotan._core.config import settings
from cotan._core.device_array import DeviceArray
from cotan._core.devices import accelerators_in_use
from cotan._core.jaxpr import ClosedJaxpr
from cotan._core.trace import Tracer, eval_trace, set_current_trace

_LONG = 4e7  # cycles, about 15 ms, from which waking another thread costs only a few percent
_ENDLESS = 3e10  # cycles from which a call stays on the caller's thread, where Ctrl-C can stop it


def lower(jaxpr: ClosedJaxpr, donated: Sequence[int] = (), kind: Callable[..., Lowering] = Lowering) -> Lowering:
    if not (settings.jax_debug_nans or settings.jax_debug_infs):
        return kind(jaxpr, donated)
    checked = hooks.instrument(jaxpr)
    with config.debug_nans(False), config.debug_infs(False):
        return kind(checked, donated)


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """The compiler makes many objects that live until it ends, and looking for garbage among them is wasted time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def executable_for(jaxpr: ClosedJaxpr, donated: tuple[int, ...] = (), name: str = "a program") -> Executable:
    recorder = events.recorder
    key = (Executable, settings.key, donated, recorder is None)
    executable = jaxpr.memo.get(key)
    if executable is None and len(jaxpr.eqns) == 1 and jaxpr.eqns[0].primitive.name == "sized_call":
        from cotan._backends.any_size import shared_executable

        executable = jaxpr.memo[key] = shared_executable(jaxpr, donated)
    if executable is None:
        if settings.jax_log_compiles:
            logging.getLogger("cotan").warning("Compiling %s for arguments of types %s.", name, jaxpr.in_avals)
        with set_current_trace(eval_trace), without_collection():
            executable = recorder.compile(jaxpr, donated, name) if recorder else Executable(lower(jaxpr, donated))
        jaxpr.memo[key] = executable
    return executable


def runs_behind(executable: Executable) -> bool:
    """Whether a call returns before it has finished. One that calls Python, or may never end, does not."""
    details = executable.details
    return _LONG <= details.span < _ENDLESS and details.bounded and not executable.callbacks.entries


def checked_array(x: Any, aval: Any) -> ArrayImpl:
    if isinstance(x, Tracer):
        raise errors.leaked_tracer(x)
    array = to_array(x)
    # Native code trusts these types.
    if type(array) not in (ArrayImpl, DeviceArray) or not same_type(array.aval, aval):
        raise TypeError(f"A program that was compiled for an argument of type {aval} was given {array.aval}.")
    return array


def take_over(array: ArrayImpl) -> np.ndarray:
    """Delete a donated array. Gives its memory, or a copy if anything else can still see that."""
    value, alone = array._numpy(), object()
    array.delete()
    if sys.getrefcount(value) == sys.getrefcount(alone) and allocator.is_whole_allocation(value):
        return value
    copy = allocator.empty(value.shape, value.dtype, value.nbytes)
    copy[...] = value
    return copy


def _interpret(jaxpr: ClosedJaxpr, arrays: list[ArrayImpl], donated: tuple[int, ...]) -> list[Any]:
    outputs = [ArrayImpl(aval, to_array(x)._numpy()) for x, aval in zip(jaxpr(*arrays), jaxpr.out_avals)]
    for position in donated:
        arrays[position].delete()
    return outputs


def execute(
    jaxpr: ClosedJaxpr, args: Sequence[Any], donated: tuple[int, ...] = (), name: str = "a program"
) -> list[Any]:
    """The outputs of a jaxpr. The arguments at the positions in `donated` are deleted."""
    if hooks.meshes_exist and (outputs := hooks.execute_on_mesh(jaxpr, args, donated)) is not None:
        return outputs
    if hooks.accelerators and accelerators_in_use():
        from cotan._backends import routing

        return routing.execute(jaxpr, args, donated, name)
    return execute_on_host(jaxpr, args, donated, name)


def execute_on_host(jaxpr: ClosedJaxpr, args: Sequence[Any], donated: tuple[int, ...], name: str) -> list[Any]:
    arrays = [
        x if type(x) is ArrayImpl and x.aval is var.aval else checked_array(x, var.aval)
        for x, var in zip(args, jaxpr.jaxpr.invars, strict=True)
    ]
    if settings.cotan_interpret:
        return _interpret(jaxpr, arrays, donated)
    executable = executable_for(jaxpr, donated, name)
    behind = runs_behind(executable) and settings.jax_cpu_enable_async_dispatch
    inputs = [background.value_or_promise(x) if behind else x._numpy() for x in arrays]
    for position in donated:
        if arrays[position].is_deleted():  # it was donated twice
            inputs[position] = np.array(background.resolved(inputs[position]))
        else:
            inputs[position] = None
            inputs[position] = take_over(arrays[position])
    if behind:
        return background.start(executable, inputs)
    return list(map(ArrayImpl, executable.out_avals, executable(inputs)))
