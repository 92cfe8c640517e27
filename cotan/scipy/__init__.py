"""SciPy's functions for arrays that can be traced. Each submodule loads when it is first used."""

from cotan._core.lazy import lazy_attributes

__all__ = [
    "cluster",
    "fft",
    "integrate",
    "interpolate",
    "linalg",
    "ndimage",
    "optimize",
    "signal",
    "sparse",
    "spatial",
    "special",
    "stats",
]
__getattr__ = lazy_attributes(__name__, __all__)
