"""The devices that arrays live on. The CPU devices of one process share its memory, and each has a thread."""

import functools
import importlib.util
import os
import re
import threading
from typing import Any, NamedTuple

from cotan._core import hooks
from cotan._core.config import Option, renew_keys, settings
from cotan._core.source import warn

_COUNT_FLAG = r"--xla_force_host_platform_device_count=(\d+)"
_ALIASES = {"gpu": "cuda"}
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg")  # NVIDIA's driver makes the first; under WSL there is the second

started: dict[str, Any] = {}  # each accelerator's `Platform`, by name
_starting = threading.RLock()


def reconsider_platforms() -> None:
    """Have the next operation find out again whether an accelerator is in use."""
    hooks.accelerators = True
    renew_keys()


class _PlatformOption(Option):
    def set(self, value: Any) -> None:
        super().set(value)
        reconsider_platforms()

    def _set_for_thread(self, value: Any) -> None:
        super()._set_for_thread(value)
        reconsider_platforms()


platforms = _PlatformOption(
    "jax_platforms", None, "The platforms that may be used, with commas; the first is the default."
)
platform_name = _PlatformOption("jax_platform_name", "", "The platform to use, if `jax_platforms` names none.")


class _Host(threading.local):
    """A context in which the default device is the CPU, for Cotan's own work there."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *exception: object) -> None:
        self.depth -= 1


host = _Host()


class _Job:
    """The processes that run this program together. When there are several, each has one device."""

    processes = 1
    index = 0


job = _Job()


class Memory(NamedTuple):
    """One of a device's memories."""

    kind: str


class Device:
    """One place where arrays are held and programs run. Get them from `cotan.devices()`."""

    __module__ = "cotan"

    def __init__(self, id: int, client: Any = None, device_kind: str = "cpu") -> None:
        self.id = self.local_hardware_id = id
        self.client, self.device_kind = client, device_kind  # an accelerator's client is its `Platform`
        self.platform: str = "cpu" if client is None else client.platform
        self._backend: str = "cpu" if client is None else client.name

    @property
    def process_index(self) -> int:
        return self.id if job.processes > 1 and self.client is None else job.index

    host_id = task_id = process_index

    def default_memory(self) -> Memory:
        """The memory that the device's arrays are in."""
        return Memory("device")

    def addressable_memories(self) -> list[Memory]:
        """The memories that the device can read."""
        return [self.default_memory()]

    def memory_stats(self) -> dict[str, int] | None:
        """Figures on the device's own allocator, or None for a CPU, which has none."""
        return None if self.client is None else self.client.memory_stats(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return (_cpu_device, (self.id,)) if self.client is None else (_accelerator, (self._backend, self.id))

    def __str__(self) -> str:
        return f"{self._backend}:{self.id}"

    def __repr__(self) -> str:
        return f"{self._backend.title().replace('_', '')}Device(id={self.id})"


@functools.cache
def _cpu_device(number: int) -> Device:
    return Device(number)


@functools.cache
def _cpu_devices(count: int) -> tuple[Device, ...]:
    if job.processes > 1:
        return tuple(map(_cpu_device, range(job.processes)))
    # Libraries set XLA_FLAGS after the import, so they are read at the first use of a device.
    flags = os.environ.get("XLA_FLAGS", "")
    if ignored := re.sub(_COUNT_FLAG, "", flags).split():
        warn(f"Cotan does not use XLA, and ignores these XLA_FLAGS: {' '.join(ignored)}")
    if count < 0:
        asked = re.findall(_COUNT_FLAG, flags)
        count = int(asked[-1]) if asked else 1
    return tuple(map(_cpu_device, range(max(count, 1))))


def _accelerator(backend: str, number: int) -> Device:
    return next(device for device in devices(backend) if device.id == number)


@functools.cache
def _sees_a_gpu() -> bool:
    return any(map(os.path.exists, _DRIVER_FILES)) and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


@functools.cache
def _detected() -> str:
    """The default platform when none is named: an accelerator that is there and whose extra is installed."""
    if _sees_a_gpu():
        # PyTorch brings the bindings too, but not cuDNN's front end.
        if all(map(importlib.util.find_spec, ("cudnn", "cuda", "cuda.bindings"))):
            return "cuda"
        if os.path.exists(_DRIVER_FILES[0]):
            message = "Running on the CPU. To use the NVIDIA GPU, install cotan[cuda]; or set JAX_PLATFORMS=cpu."
            warn(message)
    return "tpu" if importlib.util.find_spec("libtpu") else "cpu"


@functools.cache
def _names(listed: str) -> list[str]:
    return [_ALIASES.get(name, name) for name in listed.lower().replace(",", " ").split()]


def _backend_named(backend: Any) -> str:
    allowed = _names(settings.jax_platforms or "")
    if not backend:
        if allowed[1:] and allowed[0] == "cuda" and "cuda" not in started and not _sees_a_gpu():
            return allowed[1]
        return (allowed or _names(settings.jax_platform_name or "") or [_detected()])[0]
    given = backend if isinstance(backend, str) else getattr(backend, "name", None) or backend.platform
    name = _ALIASES.get(given, given)
    if allowed and name not in (*allowed, "cpu"):
        raise RuntimeError(
            f"Unknown backend {given}. JAX_PLATFORMS allows only {allowed}; add {name} to it, or unset it."
        )
    return name


def _platform(name: str) -> Any:
    if name not in started:
        with _starting:
            if name not in started:
                started[name] = hooks.start_platform(name)
                reconsider_platforms()
    return started[name]


def accelerators_in_use() -> bool:
    """Whether arrays can be anywhere but in the host's memory. While `hooks.accelerators` is false, they cannot."""
    if not started:
        with _starting:
            current_device()  # which starts its platform
            hooks.accelerators = bool(started)
    return bool(started)


class _DefaultDevice(Option):
    def _checked(self, value: Any) -> Any:
        if value is not None and not isinstance(value, Device) and value not in ("cpu", "gpu", "cuda", "tpu"):
            raise ValueError(
                f"default_device takes one of cotan.devices(), 'cpu', 'gpu', 'tpu' or None, got {value!r}."
            )
        if isinstance(value, str) and value != "cpu":
            reconsider_platforms()
        return value


default_device = _DefaultDevice("jax_default_device", None, "The device of arrays that were not put on any.")


def default_is_chosen() -> bool:
    return bool(host.depth) or settings.jax_default_device is not None


def current_device() -> Device:
    """The device of an array that was not put on any."""
    chosen = settings.jax_default_device
    if isinstance(chosen, Device) and not (host.depth and chosen.client):
        return chosen
    name = "cpu" if host.depth else _backend_named(chosen)
    return _cpu_device(job.index) if name == "cpu" else _platform(name).devices[0]


def devices(backend: str | None = None) -> list[Device]:
    """All devices of a backend, such as "cpu", "gpu" or "tpu". `jax_num_cpu_devices` sets the number of CPUs."""
    name = _backend_named(backend)
    return list(_cpu_devices(settings.jax_num_cpu_devices) if name == "cpu" else _platform(name).devices)


def local_devices(
    process_index: int | None = None, backend: str | None = None, host_id: int | None = None
) -> list[Device]:
    """The devices of one process, by default this one."""
    process = process_index if host_id is None else host_id
    process = job.index if process is None else process
    if process not in range(job.processes):
        raise ValueError(f"Unknown process_index {process}: the number of processes is {job.processes}.")
    return [device for device in devices(backend) if device.process_index == process]


def device_count(backend: str | None = None) -> int:
    """The number of devices in all processes."""
    return len(devices(backend))


def local_device_count(backend: str | None = None) -> int:
    """The number of devices in this process."""
    return len(local_devices(backend=backend))


def default_backend() -> str:
    """The name of the platform that programs run on."""
    return devices()[0].platform


def process_indices(backend: str | None = None) -> list[int]:
    """The index of every process that has a device."""
    return sorted({device.process_index for device in devices(backend)})


def process_count(backend: str | None = None) -> int:
    """The number of processes that have a device."""
    return len(process_indices(backend))


def process_index(backend: str | None = None) -> int:
    """The index of this process."""
    _backend_named(backend)
    return job.index


def join_job(index: int, processes: int) -> None:
    """Make this process one of several."""
    job.index, job.processes = index, processes
    _cpu_devices.cache_clear()
