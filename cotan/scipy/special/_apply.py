"""How the special functions hand their arguments to a primitive."""

from cotan._core.array import Array
from cotan._core.primitive import Primitive
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike
from cotan.numpy._promotion import promote_args_inexact


def real_args(name: str, *args: ArrayLike) -> list[Array]:
    """The arguments in one real floating dtype and one rank."""
    arrays = promote_args_inexact(name, *args)
    if arrays[0].aval.kind == "c":
        raise ValueError(with_user_line(f"{name} does not support complex-valued inputs. Pass real numbers."))
    return arrays


def call(name: str, primitive: Primitive, *args: ArrayLike) -> Array:
    """Promote the arguments and bind. The primitive refuses a dtype that it does not take."""
    return primitive.bind(*promote_args_inexact(name, *args))
