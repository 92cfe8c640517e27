"""Features whose interface JAX has not fixed yet."""

from cotan._core.lazy import lazy_attributes as _lazy_attributes
from cotan.lax._callbacks import io_callback

__all__ = ["io_callback"]

__getattr__ = _lazy_attributes(
    __name__, ("checkify", "jet", "maps", "mesh_utils", "multihost_utils", "ode", "pallas", "shard_map", "sparse")
)
