"""Tools for training and serving models. Each module loads when it is first used."""

from cotan._core.lazy import lazy_attributes as _lazy_attributes

_SUBMODULES = "checkpoints data implicit kernels lora losses monitor optimizers partitioning quant utils".split()

__all__ = [*_SUBMODULES]
__getattr__ = _lazy_attributes(__name__, _SUBMODULES)


def __dir__() -> list[str]:
    return sorted({*globals(), *_SUBMODULES})
