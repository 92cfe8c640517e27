"""`Builtin`, the base of Cotan's own primitives, which keeps all the rules of one primitive in one class."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from cotan._core.array import typeof
from cotan._core.avals import ShapedArray
from cotan._core.primitive import Primitive, no_effects
from cotan._core.staging import trace_closed
from cotan.interpreters import ad, batching, mlir
from cotan.interpreters import partial_eval as pe


class Builtin(Primitive):
    """A primitive whose methods are its rules. Making an instance enters them in the interpreters' tables.

    Each rule also takes the primitive's parameters as keywords.

    - `abstract(*avals)`: the output type, after checking the inputs. Compiled code relies on those checks.
    - `effects(*avals)`: the set of effects, if there can be any.
    - `reference(*numpy_arrays)`: the result, computed with NumPy. It may be a view, but no input may be changed.
    - `evaluate(*arrays)`: in place of `reference`, the result computed from concrete Cotan arrays.
    - `jvp(primals, tangents)`. Or set `linear = True` if the primitive is linear in all its inputs together, or
      `differentiable = False` if its derivative is zero.
    - `transpose(cotangent, *args)`.
    - `batch(args, dims)`, called when something is batched, or `batch_axis(axis_data, args, dims)`, which is also
      called whenever the axis has a name, since a collective may use it.
    - `partial_eval(trace, *args)` and `dce(used_outputs, eqn)`, for a primitive that holds a jaxpr.
    - `expand(*args)`: the same computation in simpler primitives. The compiler uses it for every primitive that it
      does not know, and it stands in for a missing `abstract`, `reference`, `jvp`, `transpose` or `batch`.
    - `expand_on_accelerator(*args)`: what a GPU or a TPU uses in place of `expand`, where another form suits it better.
    - `expand_complex(*args)`: what the compiler uses when an input or output is complex.
    """

    cache_types = True
    linear = False
    differentiable = True
    has_closures = False  # whether a parameter may hold traced values, so that `batch_axis` is always called

    # Whether each output element depends only on the inputs at its own position. `expand` is then traced once, on
    # scalars, and inlined in kernels, so it must bind nothing but elementwise primitives.
    elementwise = False

    abstract: Any = None
    effects: Any = None
    evaluate: Any = None
    jvp: Any = None
    transpose: Any = None
    batch: Any = None
    batch_axis: Any = None
    partial_eval: Any = None
    dce: Any = None
    expand: Any = None
    expand_complex: Any = None

    def __init__(self, name: str) -> None:
        super().__init__(name)
        expands = self.expand is not None
        if self.reference is None:
            self.impl = self.evaluate or self.expand  # type: ignore[method-assign]
        transpose = self.transpose or (self._expanded_transpose if expands and self.linear else None)
        batch = self.batch or (self._expanded_batch if expands and self.batch_axis is None else None)
        rules: list[tuple[Any, Any]] = [
            (ad.primitive_jvps, self.jvp or self._default_jvp()),
            (ad.primitive_transposes, transpose),
            (batching.primitive_batchers, batch),
            (batching.fancy_primitive_batchers, self.batch_axis and self._batch_if_concerned),
            (pe.custom_partial_eval_rules, self.partial_eval),
            (pe.dce_rules, self.dce),
            (mlir.lowerings, self.expand),
        ]
        for table, rule in rules:
            if rule is not None:
                table[self] = rule

    def _batch_if_concerned(
        self, axis_data: batching.AxisData, args: Sequence[Any], dims: Sequence[Any], /, **params: Any
    ) -> Any:
        if axis_data.name is None and not self.has_closures and all(dim is None for dim in dims):
            return batching.bind_unbatched(self, args, params)
        return self.batch_axis(axis_data, args, dims, **params)

    def abstract_eval(self, *avals: Any, **params: Any) -> tuple[Any, frozenset[Any]]:
        if self.abstract is None:
            jaxpr = trace_closed(self._flat_expansion(params), avals)
            return self._unflat(jaxpr.out_avals), jaxpr.effects
        effects = no_effects if self.effects is None else frozenset(self.effects(*avals, **params))
        return self.abstract(*avals, **params), effects

    def check_kind(self, aval: ShapedArray, kinds: str) -> None:
        """For `abstract`: refuse an operand unless `kinds` has the letter for its dtype."""
        if aval.kind not in kinds:
            raise TypeError(f"{self.name} does not accept dtype {aval.dtype}. Convert the operand with `.astype`.")

    def check_dtypes(self, avals: Sequence[ShapedArray]) -> None:
        """For `abstract`: refuse operands whose dtypes differ."""
        if any(aval.dtype != avals[0].dtype for aval in avals):
            raise TypeError(
                f"lax.{self.name} requires arguments to have the same dtypes, "
                f"got {', '.join(dict.fromkeys(str(aval.dtype) for aval in avals))}. "
                "Convert them, or use the function from cotan.numpy, which promotes."
            )

    def _flat_expansion(self, params: dict[str, Any]) -> Callable[..., Sequence[Any]]:
        expand = functools.partial(self.expand, **params)
        return expand if self.multiple_results else lambda *args: [expand(*args)]

    def _unflat(self, outputs: Sequence[Any]) -> Any:
        return outputs if self.multiple_results else outputs[0]

    def _default_jvp(self) -> Callable[..., Any] | None:
        if not self.differentiable:
            return self._zero_jvp
        if self.linear:
            return self._linear_jvp
        return None if self.expand is None else self._expanded_jvp

    def _zero_jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        out = self.bind(*primals, **params)
        return out, [*map(ad.Zero.from_primal_value, out)] if self.multiple_results else ad.Zero.from_primal_value(out)

    def _linear_jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        return self.bind(*primals, **params), self.bind(*map(ad.instantiate_zeros, tangents), **params)

    def _expanded_jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        outputs, tangents_out = ad.jvp_flat(self._flat_expansion(params), primals, tangents)
        return self._unflat(outputs), self._unflat(tangents_out)

    def _expanded_transpose(self, cotangent: Any, *args: Any, **params: Any) -> list[Any]:
        cotangents = cotangent if self.multiple_results else [cotangent]
        return ad.transpose_function(self._flat_expansion(params), args, cotangents)

    def _expanded_batch(self, args: Sequence[Any], dims: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        axis_data = batching.AxisData(None, batching.batch_size(args, dims))
        outputs, dims_out = batching.batch_flat(self._flat_expansion(params), axis_data, args, dims)
        return self._unflat(outputs), self._unflat(dims_out)


def aval_of(x: Any) -> Any:
    """The type of an array, a `Zero` or an `UndefinedPrimal`."""
    return x.aval if type(x) is ad.Zero or type(x) is ad.UndefinedPrimal else typeof(x)
