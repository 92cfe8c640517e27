"""NVIDIA's driver, through `cuda-bindings`: starting it, and turning its statuses into errors that say what to do."""

from typing import Any

from cuda.bindings import driver as cu

from cotan._core.errors import JaxRuntimeError
from cotan._core.source import with_user_line

Status = cu.CUresult
OR_USE_THE_CPU = "To run on the CPU instead, set JAX_PLATFORMS=cpu."
_OLDEST = 13000  # the CUDA version that the libraries in the `cuda` extra are built for
_UPGRADE = "Install NVIDIA's driver 580 or later."
_POISONED = "The GPU cannot be used again in this process. The fault may lie in an earlier call, since they run behind."
_ADVICE = {
    Status.CUDA_ERROR_NO_DEVICE: "The driver sees no GPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES.",
    Status.CUDA_ERROR_NOT_INITIALIZED: "CUDA does not survive a fork. Start child processes with the 'spawn' method.",
    Status.CUDA_ERROR_OUT_OF_MEMORY: "The GPU is out of memory. `nvidia-smi` shows which processes hold it.",
    Status.CUDA_ERROR_UNSUPPORTED_PTX_VERSION: f"The driver is too old for this code. {_UPGRADE}",
    Status.CUDA_ERROR_STUB_LIBRARY: f"Only a stub of the driver was found. {_UPGRADE}",
    Status.CUDA_ERROR_SYSTEM_DRIVER_MISMATCH: "The driver's parts have different versions. Restart the machine.",
    Status.CUDA_ERROR_ILLEGAL_ADDRESS: _POISONED,
    Status.CUDA_ERROR_MISALIGNED_ADDRESS: _POISONED,
    Status.CUDA_ERROR_LAUNCH_FAILED: _POISONED,
}


class DriverError(JaxRuntimeError):
    """A call of the driver failed."""


def check(result: tuple[Any, ...]) -> Any:
    """What a call of the bindings gave after its status, which must be success."""
    if result[0]:
        name = Status(result[0]).name
        kind = "RESOURCE_EXHAUSTED" if result[0] == Status.CUDA_ERROR_OUT_OF_MEMORY else "INTERNAL"
        raise DriverError(with_user_line(f"{kind}: the GPU's driver reported {name}. {_ADVICE.get(result[0], '')}"))
    return result[1] if len(result) == 2 else result[1:]


def start() -> int:
    """Start the driver, and count its GPUs."""
    try:
        answer = cu.cuDriverGetVersion()
    except RuntimeError:  # the bindings could not load it
        raise RuntimeError(f"Unknown backend gpu: no NVIDIA driver was found. {_UPGRADE} {OR_USE_THE_CPU}") from None
    if (version := check(answer)) < _OLDEST:
        raise RuntimeError(
            f"The NVIDIA driver is too old: it supports CUDA {version // 1000}.{version % 1000 // 10}, and Cotan needs "
            f"{_OLDEST // 1000}.0. {_UPGRADE} {OR_USE_THE_CPU}"
        )
    try:
        check(cu.cuInit(0))
    except DriverError as error:
        raise RuntimeError(f"Unable to initialize backend gpu. {error}\n{OR_USE_THE_CPU}") from None
    return check(cu.cuDeviceGetCount())
