"""The back ends that this process can use, and their caches."""

from typing import Any

from cotan._core import devices
from cotan._transforms.jit import clear_caches

__all__ = [
    "backends",
    "clear_backends",
    "clear_in_memory_compilation_cache",
    "get_backend",
    "get_default_device",
    "register_backend_cache",
]


class _Client:
    """The CPU back end."""

    platform = "cpu"
    runtime_type = "cotan"
    local_devices = staticmethod(devices.local_devices)
    device_count = staticmethod(devices.device_count)
    local_device_count = staticmethod(devices.local_device_count)
    process_index = staticmethod(devices.process_index)
    devices = staticmethod(devices.devices)


_cpu = _Client()
_caches: list[Any] = []


def backends() -> dict[str, Any]:
    """Each available back end, by the name of its platform."""
    return {"cpu": _cpu}


def get_backend(platform: Any = None) -> Any:
    """The back end of a platform, or the default one."""
    if platform is not _cpu:
        devices.devices(platform)  # which refuses an unknown platform
    return _cpu


def get_default_device() -> devices.Device:
    """The device that new arrays are put on."""
    return devices.current_device()


def register_backend_cache(cache: Any, for_what: Any) -> None:
    """Have `clear_backends` call `cache.cache_clear()`."""
    _caches.append(cache)


def clear_in_memory_compilation_cache() -> None:
    """Forget the compiled programs that this process holds."""
    clear_caches()


def clear_backends() -> None:
    """Forget every compiled program, and empty the registered caches."""
    clear_caches()
    for cache in _caches:
        cache.cache_clear()
