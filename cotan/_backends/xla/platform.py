"""Finding and starting a PJRT client: XLA's own for the CPU, or a plugin's, such as the one for TPUs."""

import importlib.util
import os

from cotan._backends.platforms import Platform, pjrt_plugins
from cotan._core.config import settings


def _plugin_library(name: str) -> str:
    path = pjrt_plugins().get(name) or os.environ.get("TPU_LIBRARY_PATH")
    if path is None:
        if (package := importlib.util.find_spec("libtpu")) is None or package.origin is None:
            raise RuntimeError(
                "Unknown backend tpu: its PJRT plugin is not installed. On a machine with TPUs, install cotan[xla] "
                "and libtpu, or set TPU_LIBRARY_PATH to libtpu.so. To run elsewhere, set JAX_PLATFORMS=cpu."
            )
        path = os.path.join(os.path.dirname(package.origin), "libtpu.so")
    if not os.path.isfile(path):
        raise RuntimeError(f"Unknown backend {name}: there is no file {path!r}. Give the path of its PJRT plugin.")
    return path


def start(name: str) -> Platform:
    library = None if name == "xla_cpu" else _plugin_library(name)
    if importlib.util.find_spec("jaxlib") is None:
        raise RuntimeError(f"Unknown backend {name}: it is reached through jaxlib. Install cotan[xla].")
    from cotan._backends.xla import pjrt
    from cotan._backends.xla.client import PjrtPlatform

    if library is None:
        count = settings.jax_num_cpu_devices
        return PjrtPlatform(name, pjrt.cpu_client(count if count > 0 else None))
    try:
        return PjrtPlatform(name, pjrt.plugin_client(name, library))
    except RuntimeError as error:
        raise RuntimeError(
            f"Unable to initialize backend {name!r} from {library}: {error}\nCheck that the devices are attached, that "
            "no other process holds them and that the plugin suits this jaxlib. Or set JAX_PLATFORMS=cpu."
        ) from None
