"""The few calls into `jaxlib` that Cotan needs, made in a way that never imports `jax`."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (jaxlib finds the narrow dtypes there)
import numpy as np

from cotan._core.errors import JaxRuntimeError
from cotan._core.source import with_user_line
from cotan._core.typing import Shape

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")  # or else every client lists its devices on standard error

from jaxlib import xla_client as xla

_OUT_OF_MEMORY = (
    "The device ran out of memory. Use a smaller batch, donate arguments with donate_argnums, recompute with "
    "checkpoint, or shard the arrays over more devices."
)


class _WithoutJax(threading.local):
    """A context in which this thread cannot import `jax`. jaxlib tries to for a type that it can do without."""

    active = False

    def __enter__(self) -> None:
        self.active = True

    def __exit__(self, *exception: object) -> None:
        self.active = False

    def find_spec(self, name: str, *unused: Any) -> None:
        if self.active and name == "jax":
            raise ModuleNotFoundError(name)


_without_jax = _WithoutJax()
sys.meta_path.insert(0, _without_jax)


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turn jaxlib's errors into Cotan's."""
    try:
        yield
    except xla.XlaRuntimeError as error:
        exhausted = "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
        raise JaxRuntimeError(with_user_line(f"{error}\n{_OUT_OF_MEMORY}" if exhausted else str(error))) from None


class TensorType(NamedTuple):
    """What jaxlib reads from an abstract value."""

    shape: Shape
    dtype: np.dtype
    weak_type: bool = False


def _sharding_class(base: type) -> type:
    """One of jaxlib's shardings, with what it expects JAX to have added. Each device has a whole array of its own."""
    added = {"memory_kind": None, "_to_xla_hlo_sharding": lambda self, ndim: xla.HloSharding.replicate()}
    return type(base.__name__, (base,), added)


_OnOne, _OnEach = _sharding_class(xla.SingleDeviceSharding), _sharding_class(xla.GSPMDSharding)


def cpu_client(devices: int | None) -> Any:
    return xla.make_cpu_client(num_devices=devices)


def plugin_client(name: str, library: str) -> Any:
    if not xla.pjrt_plugin_loaded(name):
        xla.load_pjrt_plugin_dynamically(name, library)
    if not xla.pjrt_plugin_initialized(name):
        xla.initialize_pjrt_plugin(name)
    return xla.make_c_api_client(name)


def put(value: np.ndarray, device: Any) -> Any:
    semantics = xla.HostBufferSemantics.IMMUTABLE_ONLY_DURING_CALL
    with explained():
        described = TensorType(value.shape, value.dtype)
        return xla.batched_device_put(described, _OnOne(device), [value], [device], True, True, semantics, True)


def fetch(buffer: Any) -> np.ndarray:
    with explained(), _without_jax:
        value, copied = buffer._single_device_array_to_np_array_did_copy()
    return np.array(value, order="C", copy=None if copied else True)


def copy(buffer: Any, device: Any) -> Any:
    targets = [xla.DeviceList((device,))], [_OnOne(device)], [xla.ArrayCopySemantics.ALWAYS_COPY]
    with explained():
        return xla.batched_copy_array_to_devices_with_sharding([buffer], *targets)[0]


def parsed(text: str) -> Any:
    """A module as an object of jaxlib's MLIR bindings."""
    from jaxlib.mlir import ir
    from jaxlib.mlir._mlir_libs import _jax_mlir_ext
    from jaxlib.mlir.dialects import stablehlo

    context, registry = ir.Context(), ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(registry)
    context.append_dialect_registry(registry)
    stablehlo.register_dialect(context)
    return ir.Module.parse(text, context)


class Executable:
    """A module compiled for some devices, each of which runs one replica of it."""

    def __init__(
        self, text: str, devices: Sequence[Any], results: Sequence[TensorType], callbacks: Sequence[Callable[..., Any]]
    ) -> None:
        options = xla.CompileOptions()
        options.num_replicas = len(devices)
        options.device_assignment = xla.DeviceAssignment.create(np.array([[device.id] for device in devices]))
        options.env_option_overrides = [("xla_allow_excess_precision", False)]  # a cast must round
        client, listed = devices[0].client, xla.DeviceList(tuple(devices))
        with explained():
            if callbacks:  # which jaxlib does not take with text
                self.loaded = client.compile_and_load(parsed(text), listed, options, list(callbacks))
            else:
                self.loaded = client.compile_and_load(text, listed, options)
        self._handlers = [xla.array_result_handler(x, _OnOne(devices[0]), True, True) for x in results]
        self._everywhere = _OnEach(listed, xla.HloSharding.replicate())

    def __call__(self, inputs: Sequence[Sequence[Any]], types: Sequence[TensorType]) -> list[Sequence[Any]]:
        """Start a run on a list of buffers for each device, and give a list of results for each."""
        with explained():
            if len(inputs) == 1:
                return [self.loaded.execute_sharded(inputs[0]).consume_with_handlers(self._handlers)]
            arrays = [xla.ArrayImpl(x, self._everywhere, list(each), True, True) for x, *each in zip(types, *inputs)]
            results = self.loaded.execute_sharded(arrays)
            with _without_jax:
                columns = results.disassemble_into_single_device_arrays()
        return [[column[n] for column in columns] for n in range(len(inputs))]
