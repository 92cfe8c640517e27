"""Sending calls and eager operations to their arguments' device, once an accelerator is in use."""

import functools
import logging
import sys
from collections.abc import Callable, Sequence
from typing import Any

from cotan._backends import dispatch
from cotan._backends.platforms import Buffer, Program
from cotan._core import config, hooks
from cotan._core.array import ArrayImpl, typeof
from cotan._core.config import settings
from cotan._core.device_array import DeviceArray, buffer_on, choose_device, moved
from cotan._core.devices import Device, host
from cotan._core.jaxpr import ClosedJaxpr
from cotan._core.primitive import Primitive, concrete
from cotan._core.staging import trace_closed
from cotan._core.trace import eval_trace, set_current_trace
from cotan._core.typing import Params


def compiled(jaxpr: ClosedJaxpr, compile: Callable[..., Any], *args: Any) -> Any:
    """`compile(jaxpr, *args)`, with the checks that `debug_nans` asks for."""
    with set_current_trace(eval_trace), host:  # constants are folded on the host
        if settings.jax_debug_nans or settings.jax_debug_infs:
            jaxpr = hooks.instrument(jaxpr)
        with config.debug_nans(False), config.debug_infs(False):
            return compile(jaxpr, *args)


def program_on(device: Device, jaxpr: ClosedJaxpr, donated: tuple[int, ...] = (), name: str = "a program") -> Program:
    """A jaxpr compiled for an accelerator, once for as long as the jaxpr lives."""
    key = (device, settings.key, donated)
    program = jaxpr.memo.get(key)
    if program is None:
        if settings.jax_log_compiles:
            logging.getLogger("cotan").warning("Compiling %s for arguments of types %s.", name, jaxpr.in_avals)
        program = jaxpr.memo[key] = compiled(jaxpr, device.client.compile, donated, device)
    return program


def unshare(buffers: list[Buffer], avals: Sequence[Any], donated: Sequence[int], device: Device) -> None:
    """Replace each donated buffer that anything else can still see by a copy."""
    alone = [object()]
    for position in donated:
        if sys.getrefcount(buffers[position]) > sys.getrefcount(alone[0]):
            buffers[position] = device.client.copy(buffers[position], avals[position], device)


def _on_host(args: Sequence[Any]) -> list[Any]:
    return [ArrayImpl(x.aval, x._numpy()) if type(x) is DeviceArray else x for x in args]


def _settled(outputs: Sequence[Any], device: Device, sharding: Any) -> list[Any]:
    """Results that know where they are."""
    return [
        moved(x, device, sharding)
        if type(x) in (ArrayImpl, DeviceArray)
        and (getattr(x, "_device", None) is not device or getattr(x, "_sharding", None) is not sharding)
        else x
        for x in outputs
    ]


def execute(
    jaxpr: ClosedJaxpr, args: Sequence[Any], donated: tuple[int, ...], name: str, sharding: Any = None
) -> list[Any]:
    """`dispatch.execute`, on the device that the arguments choose, or on that of `sharding`."""
    device, sharding = choose_device(args) if sharding is None else (sharding._device, sharding)
    arrays = [
        x if type(x) is DeviceArray and x.aval is var.aval else dispatch.checked_array(x, var.aval)
        for x, var in zip(args, jaxpr.jaxpr.invars, strict=True)
    ]
    if device.client is None or settings.cotan_interpret:
        with host:
            outputs = dispatch.execute_on_host(jaxpr, _on_host(arrays), donated, name)
        for position in donated:
            arrays[position].delete()
        return _settled(outputs, device, sharding)
    program = program_on(device, jaxpr, donated, name)
    buffers = [buffer_on(x, device) for x in arrays]
    if donated:
        for position in donated:
            arrays[position].delete()
        unshare(buffers, jaxpr.in_avals, donated, device)
    return [
        DeviceArray(atom.aval, buffer, device, sharding) for atom, buffer in zip(jaxpr.jaxpr.outvars, program(buffers))
    ]


@functools.lru_cache(4096)
def _operation(
    primitive: Primitive, avals: tuple[Any, ...], params: tuple[Any, ...], device: Device, options: Any
) -> tuple[Program, list[Any]]:
    def apply(*args: Any) -> list[Any]:
        result = primitive.bind(*args, **dict(params))
        return result if primitive.multiple_results else [result]

    with set_current_trace(eval_trace), host:
        jaxpr = trace_closed(apply, avals)
    return compiled(jaxpr, device.client.compile_operation, device), jaxpr.out_avals


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def run_on_device(primitive: Primitive, args: Sequence[Any], params: Params) -> Any:
    """The result of an eager operation, or NotImplemented if it is to run as it would without accelerators."""
    args = list(map(concrete, args))
    if any(isinstance(x, ArrayImpl) and type(x) not in (ArrayImpl, DeviceArray) for x in args):
        return NotImplemented  # it is spread over a mesh
    device, sharding = choose_device(args)
    if primitive.reference is None and not primitive.compiles_eagerly:
        return NotImplemented  # whatever its rule binds or executes comes back here
    if device.client is None or settings.cotan_interpret:
        if host.depth and not any(type(x) is DeviceArray for x in args):
            return NotImplemented
        with host:
            result = primitive.run(_on_host(args), params)
        outputs = _settled(result if primitive.multiple_results else [result], device, sharding)
    else:
        items = tuple(params.items())
        make = _operation if _is_hashable(items) else _operation.__wrapped__
        program, avals = make(primitive, tuple(map(typeof, args)), items, device, settings.key)
        buffers = program([buffer_on(x, device) for x in args])
        outputs = [DeviceArray(aval, buffer, device, sharding) for aval, buffer in zip(avals, buffers)]
    return outputs if primitive.multiple_results else outputs[0]


def forget() -> None:
    _operation.cache_clear()
