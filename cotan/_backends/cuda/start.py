"""The way in, which works without the `cuda` extra."""

import importlib.util

from cotan._backends.platforms import Platform


def start(name: str) -> Platform:
    if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")):
        raise RuntimeError(
            "Unknown backend gpu: the packages for NVIDIA GPUs are not installed. Run `pip install 'cotan[cuda]'`, "
            "or set JAX_PLATFORMS=cpu to run on the CPU."
        )
    from cotan._backends.cuda.runtime.platform import Cuda

    return Cuda()
