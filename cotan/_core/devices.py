"""The devices that arrays live on. The CPU devices of one process share its memory, and each has a thread."""

import functools
import os
import re
import warnings
from typing import Any, NamedTuple

from cotan._core.config import Option, settings

_COUNT_FLAG = r"--xla_force_host_platform_device_count=(\d+)"

platforms = Option("jax_platforms", None, "The platforms that may be used, separated by commas.")
platform_name = Option("jax_platform_name", "", "The platform to use, if `jax_platforms` names none.")


class _Job:
    """The processes that run this program together. When there are several, each has one device."""

    processes = 1
    index = 0


job = _Job()


class Memory(NamedTuple):
    """One of a device's memories. A CPU has only one."""

    kind: str


class Device:
    """One place where arrays are held and programs run. Get them from `cotan.devices()`."""

    __module__ = "cotan"
    platform = device_kind = "cpu"

    def __init__(self, id: int) -> None:
        self.id = self.local_hardware_id = id

    @property
    def process_index(self) -> int:
        return self.id if job.processes > 1 else 0

    host_id = task_id = process_index

    def default_memory(self) -> Memory:
        """The memory that the device's arrays are in."""
        return Memory("device")

    def addressable_memories(self) -> list[Memory]:
        """The memories that the device can read."""
        return [self.default_memory()]

    def memory_stats(self) -> dict[str, int] | None:
        """Figures on the device's own allocator, or None for a CPU, which has none."""
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return _cpu_device, (self.id,)

    def __str__(self) -> str:
        return f"cpu:{self.id}"

    def __repr__(self) -> str:
        return f"CpuDevice(id={self.id})"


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
        warnings.warn(f"Cotan does not use XLA, and ignores these XLA_FLAGS: {' '.join(ignored)}", stacklevel=3)
    if count < 0:
        asked = re.findall(_COUNT_FLAG, flags)
        count = int(asked[-1]) if asked else 1
    return tuple(map(_cpu_device, range(max(count, 1))))


def _check_backend(backend: str | None) -> None:
    wanted = backend or settings.jax_platforms or settings.jax_platform_name or "cpu"
    if "cpu" not in wanted.split(","):
        raise RuntimeError(f"Unknown backend {wanted}. Available backends are ['cpu'].")


class _DefaultDevice(Option):
    def _checked(self, value: Any) -> Any:
        if value is not None and not isinstance(value, Device) and value != "cpu":
            raise ValueError(f"default_device takes one of cotan.devices(), 'cpu' or None, got {value!r}.")
        return value


default_device = _DefaultDevice("jax_default_device", None, "The device of arrays that were not put on any.")


def current_device() -> Device:
    """The device of an array that was not put on any."""
    chosen = settings.jax_default_device
    return chosen if isinstance(chosen, Device) else _cpu_device(job.index)


def devices(backend: str | None = None) -> list[Device]:
    """All devices of a backend. `jax_num_cpu_devices` sets how many CPU devices there are."""
    _check_backend(backend)
    return list(_cpu_devices(settings.jax_num_cpu_devices))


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
    _check_backend(backend)
    return job.index


def join_job(index: int, processes: int) -> None:
    """Make this process one of several."""
    job.index, job.processes = index, processes
    _cpu_devices.cache_clear()
