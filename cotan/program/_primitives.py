"""The few primitives that only programs use."""

from collections.abc import Sequence
from typing import Any, NoReturn

from cotan import lax
from cotan._core.array import scalar_like, typeof
from cotan._core.avals import ShapedArray
from cotan.interpreters import batching
from cotan.lax._builtin import Builtin
from cotan.program._errors import ErrorKind, ProgramError


class Label(Builtin):
    """The identity, which gives a name to the output that it makes."""

    def abstract(self, x: ShapedArray, *, name: str) -> ShapedArray:
        return x

    def expand(self, x: Any, *, name: str) -> Any:
        return x

    def transpose(self, cotangent: Any, x: Any, *, name: str) -> list[Any]:
        return [cotangent]


label_p = Label("label")


class Attachment(Builtin):
    """Computes nothing. It carries `metadata` and further `jaxprs` in a stored program."""

    multiple_results = True
    cache_types = False

    def abstract(self, *, jaxprs: Any, metadata: Any) -> list[Any]:
        return []

    def expand(self, *, jaxprs: Any, metadata: Any) -> list[Any]:
        return []


attachment_p = Attachment("attachment")


class SparseCrossEntropy(Builtin):
    """The logsumexp of `logits` along `axis`, less the target's logit. A target that is out of range gives NaN."""

    def abstract(self, logits: ShapedArray, targets: ShapedArray, *, axis: int) -> ShapedArray:
        if logits.kind != "f" or targets.dtype != "int32":
            message = f"sparse_cross_entropy takes float logits and int32 targets, got {logits} and {targets}."
            raise ProgramError(ErrorKind.DTypeMismatch, message)
        if not 0 <= axis < logits.ndim or targets.shape != logits.shape[:axis] + logits.shape[axis + 1 :]:
            message = f"The targets {targets} must have the shape of the logits {logits} without axis {axis}."
            raise ProgramError(ErrorKind.ShapeMismatch, message)
        if logits.shape[axis] == 0:
            raise ProgramError(ErrorKind.InvalidDimension, "sparse_cross_entropy needs at least one class.")
        return logits.update(shape=targets.shape, weak_type=False)

    def expand(self, logits: Any, targets: Any, *, axis: int) -> Any:
        aval, shape = typeof(logits), typeof(targets).shape
        others = tuple(other for other in range(aval.ndim) if other != axis)
        logits = lax.convert_element_type(logits, "float32" if aval.dtype.itemsize < 4 else aval.dtype)
        peak = lax.reduce_max(lax.stop_gradient(logits), (axis,))
        peak = lax.select(lax.is_finite(peak), peak, lax.full_like(peak, 0))
        shifted = lax.sub(logits, lax.broadcast_in_dim(peak, aval.shape, others))
        # A masked sum shares the pass that sums the exponentials, and its derivative needs no scatter.
        classes = lax.broadcasted_iota("int32", aval.shape, axis)
        chosen = lax.eq(classes, lax.broadcast_in_dim(targets, aval.shape, others))
        picked = lax.reduce_sum(lax.select(chosen, shifted, lax.full_like(shifted, 0)), (axis,))
        loss = lax.sub(lax.log(lax.reduce_sum(lax.exp(shifted), (axis,))), picked)
        missing = lax.broadcast(scalar_like(loss, float("nan")), shape)
        return lax.convert_element_type(lax.select(lax.reduce_or(chosen, (axis,)), loss, missing), aval.dtype)


sparse_cross_entropy_p = SparseCrossEntropy("sparse_cross_entropy")


class CustomCall(Builtin):
    """An operation that is known only by its target, version and type. A rewrite says what it computes."""

    def abstract(self, *avals: ShapedArray, target: str, version: int, result: ShapedArray) -> ShapedArray:
        return result

    def _refuse(self, rule: str, advice: str, params: dict[str, Any]) -> NoReturn:
        name = f"custom_call {params['target']!r} (version {params['version']})"
        raise ProgramError(ErrorKind.MissingRule, f"{name} has no {rule}. {advice}")

    def expand(self, *args: Any, **params: Any) -> NoReturn:
        self._refuse("implementation", "Replace it with `rewrite` before running the program.", params)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> NoReturn:
        self._refuse("derivative rule", "Give one in `jvp_rules` or `vjp_rules`, under its target.", params)

    def transpose(self, cotangent: Any, *args: Any, **params: Any) -> NoReturn:
        self._refuse("rule for its transpose", "Give one in `vjp_rules`, under its target.", params)

    def batch(self, args: Sequence[Any], dims: Sequence[int | None], **params: Any) -> NoReturn:
        size = batching.batch_size(args, dims)
        self._refuse(f"rule for a batch of {size}", "Replace it with `rewrite` before `vmap`.", params)


custom_call_p = CustomCall("custom_call")
