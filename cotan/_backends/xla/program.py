"""A jaxpr compiled for PJRT devices, with its constants on them and its way back into Python."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from cotan._backends.platforms import Buffer
from cotan._backends.xla import pjrt, syntax
from cotan._backends.xla.module import Module
from cotan._core.avals import ShapedArray
from cotan._core.config import settings
from cotan._core.device_array import buffer_on
from cotan._core.devices import Device, host
from cotan._core.errors import JaxRuntimeError


def to_tensor(value: np.ndarray, aval: ShapedArray) -> np.ndarray:
    return np.zeros(aval.shape, bool) if aval.kind == "0" else value


def from_tensor(value: np.ndarray, aval: ShapedArray) -> np.ndarray:
    return np.zeros(aval.shape, aval.storage) if aval.kind == "0" else value


def _tensor_types(avals: Sequence[ShapedArray]) -> tuple[pjrt.TensorType, ...]:
    return tuple(pjrt.TensorType(x.shape, syntax.held_as(x)) for x in avals)


class _Callbacks:
    """Calls Python for a program, on XLA's threads but with the caller's options, and keeps the first exception."""

    def __init__(self, may_stop: bool) -> None:
        self._may_stop = may_stop  # a replica may not, since the others would wait for it
        self._turn = threading.RLock()
        self._options: dict[str, Any] = {}
        self._errors: list[BaseException] = []

    def call(self, callback: Any, *values: np.ndarray) -> tuple[np.ndarray, ...]:
        function, inputs, outputs = callback
        own = dict(vars(settings))
        vars(settings).update(self._options)
        try:
            if not self._errors:
                with host:
                    results = function(*map(from_tensor, values, inputs))
                return tuple(np.asarray(to_tensor(x, aval), order="C") for x, aval in zip(results, outputs))
        except BaseException as error:
            self._errors.append(error)
        finally:
            vars(settings).clear()
            vars(settings).update(own)
        if self._may_stop:
            raise RuntimeError("A callback failed.")
        return tuple(np.zeros(x.shape, x.dtype) for x in _tensor_types(outputs))

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """The context of one whole run, which raises what a callback raised."""
        with self._turn:
            self._options, self._errors = dict(vars(settings)), []
            try:
                yield
            except JaxRuntimeError:
                if not self._errors:
                    raise
            if self._errors:
                raise self._errors.pop(0)


# Many jaxprs give one text, such as those of an eager loop that is run again.
_shared_executable: Callable[..., pjrt.Executable] = functools.lru_cache(256)(pjrt.Executable)


class _Loaded:
    """A module on the devices that have these handles in jaxlib."""

    def __init__(self, module: Module, devices: Sequence[Device], handles: tuple[Any, ...]) -> None:
        self._constants = [[buffer_on(x, device) for x in module.constants] for device in devices]
        self._types = _tensor_types(module.inputs)
        self._python = _Callbacks(may_stop=len(devices) == 1) if module.callbacks else None
        callbacks = tuple(functools.partial(self._python.call, x) for x in module.callbacks) if self._python else ()
        compile = pjrt.Executable if callbacks else _shared_executable
        self._executable = compile(module.text, handles, _tensor_types(module.outputs), callbacks)

    def run(self, buffers: Sequence[list[Buffer]]) -> Sequence[Sequence[Buffer]]:
        inputs = [given + constants for given, constants in zip(buffers, self._constants)]
        if self._python is None:
            return self._executable(inputs, self._types)
        # As on the CPU, a program that calls Python has finished, or raised, by the time that it returns.
        with self._python.serving(), pjrt.explained():
            results = self._executable(inputs, self._types)
            for outputs in results:
                for buffer in outputs:
                    buffer.block_until_ready()
        return [outputs[:-1] for outputs in results]

    def as_text(self) -> str:
        """The program as XLA has optimised it."""
        return self._executable.loaded.get_hlo_text()

    def memory_analysis(self) -> tuple[int, ...]:
        """The bytes of the arguments, the results, the results that reuse arguments, and the temporaries."""
        stats = self._executable.loaded.get_compiled_memory_stats()
        return tuple(getattr(stats, f"{part}_size_in_bytes") for part in ("argument", "output", "alias", "temp"))


class OnDevice(_Loaded):
    def __call__(self, buffers: list[Buffer]) -> Sequence[Buffer]:
        return self.run([buffers])[0]


class OnMesh(_Loaded):
    def __call__(self, buffers: list[list[Buffer]]) -> Sequence[Sequence[Buffer]]:
        return self.run([given[1:] for given in buffers])  # the first is the position, which a replica knows
