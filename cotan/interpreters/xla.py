"""What remains of JAX's interface to XLA."""

from typing import Any

from cotan._core.array import to_array
from cotan._core.primitive import Primitive
from cotan.interpreters import mlir

__all__ = ["apply_primitive"]


def apply_primitive(prim: Primitive, *args: Any, **params: Any) -> Any:
    """Compute a primitive by its lowering rule, as in `prim.def_impl(partial(apply_primitive, prim))`."""
    if prim.reference is not None:
        return prim.run(args, params)
    if prim not in mlir.lowerings:
        raise NotImplementedError(f"Lowering rule for '{prim}' not found. Add one with mlir.register_lowering.")
    return mlir.lowerings[prim](*map(to_array, args), **params)
