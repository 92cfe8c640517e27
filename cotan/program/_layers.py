"""Operations for neural networks, on values with named axes."""

from cotan._core import dtypes
from cotan.program._errors import ErrorKind, ProgramError
from cotan.program._primitives import sparse_cross_entropy_p
from cotan.program._value import Value, innermost


def embedding(table: Value, ids: Value, axis: str) -> Value:
    """The rows of `table` at the int32 `ids`, whose axes take the place of `axis`. An id out of range gives NaN."""
    if ids.dtype != dtypes.int32:
        raise ProgramError(ErrorKind.DTypeMismatch, f"embedding takes int32 ids, got {ids.spec}.")
    return table.gather(ids, axis)


def sparse_cross_entropy(logits: Value, targets: Value, axis: str) -> Value:
    """The logsumexp of `logits` over `axis`, less the target's logit. A target out of range gives NaN.

    `targets` are int32, and have exactly the other axes of `logits`, in any order.
    """
    position = logits.spec.axis(axis)
    others = [dim for dim in logits.dims if dim.name != axis]
    if set(targets.names) != {dim.name for dim in others}:
        kind = ErrorKind.AxisNotFound if len(targets.dims) == len(others) else ErrorKind.RankMismatch
        message = f"The targets need exactly the axes of {logits.spec} other than {axis!r}, got {targets.spec}."
        raise ProgramError(kind, message)
    operands = [logits, targets.broadcast_to(others)]
    return innermost(operands)._apply(sparse_cross_entropy_p, operands, {"axis": position})


def sparse_cross_entropy_mean(logits: Value, targets: Value, axis: str) -> Value:
    """The average of `sparse_cross_entropy` over all targets."""
    return sparse_cross_entropy(logits, targets, axis).mean()
