"""The back ends that this process can use, and their caches."""

import functools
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
    """One back end."""

    runtime_type = "cotan"

    def __init__(self, name: str) -> None:
        self.name, self.platform = name, devices.devices(name)[0].platform
        for function in devices.devices, devices.local_devices, devices.device_count, devices.local_device_count:
            setattr(self, function.__name__, functools.partial(function, backend=name))

    process_index = staticmethod(devices.process_index)


_client = functools.cache(_Client)
_caches: list[Any] = []


def backends() -> dict[str, Any]:
    """Each back end that is in use, by its name."""
    devices.accelerators_in_use()  # which starts the default one
    return {name: _client(name) for name in ("cpu", *devices.started)}


def get_backend(platform: Any = None) -> Any:
    """The back end of a platform, or the default one."""
    return _client(devices.devices(platform)[0]._backend)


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
