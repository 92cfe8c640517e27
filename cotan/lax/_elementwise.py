"""`Elementwise`, the base of primitives that work on each position of their operands by itself."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cotan._core import dtypes, hooks
from cotan._core.array import typeof
from cotan._core.avals import ShapedArray
from cotan._core.typing import DType, Shape
from cotan.interpreters import ad, batching
from cotan.lax._builtin import Builtin
from cotan.lax._formula import PRIMITIVES, Term
from cotan.lax._shapes import broadcast_to

# The kinds of dtype that an operand may have; see `dtypes.kind`.
FLOAT, COMPLEX, INEXACT, INTEGER, BITS = "f", "c", "fc", "iu", "biu"
REAL, NUMBER, ORDERED, ANY = "iuf", "iufc", "biuf", "biufcx0"
_KIND_NAMES = {"b": "bool", "i": "signed integer", "u": "unsigned integer", "f": "floating", "c": "complex"}

Rule = Callable[..., Any]


def widen(x: np.ndarray) -> np.ndarray:
    return x if (wider := dtypes.wider(x.dtype)) is None else x.astype(wider)


def broadcast_shape(name: str, avals: Sequence[ShapedArray]) -> Shape:
    """The shape of a result whose operands are scalars, or have one rank and sizes that are equal or 1."""
    shapes = [aval.shape for aval in avals if aval.shape]
    if not shapes or shapes.count(shapes[0]) == len(shapes):
        return shapes[0] if shapes else ()
    listed = ", ".join(map(str, shapes))
    if len({len(shape) for shape in shapes}) > 1:
        raise TypeError(
            f"{name}: arrays must have the same number of dimensions, got shapes {listed}. "
            "Broadcast them first, or use the function from cotan.numpy."
        )
    sizes = [set(axis) - {1} for axis in zip(*shapes)]
    if any(len(choices) > 1 for choices in sizes):
        raise TypeError(f"{name} got incompatible shapes for broadcasting: {listed}.")
    return tuple(min(choices, default=1) for choices in sizes)


def unbroadcast(cotangent: Any, shape: Shape) -> Any:
    """The transpose of `broadcast_to`: sum a cotangent down to an operand's shape."""
    full = typeof(cotangent).shape
    if full == shape:
        return cotangent
    kept = tuple(axis for axis, size in enumerate(shape) if size == full[axis])
    total = hooks.reduce_sum(cotangent, tuple(axis for axis in range(len(full)) if axis not in kept))
    return hooks.broadcast_in_dim(total, shape, kept) if shape else total


def align_batches(args: Sequence[Any], dims: Sequence[int | None]) -> tuple[list[Any], int]:
    """Operands that broadcast against each other with their batch axes in one place, and that place."""
    shapes = [typeof(x).shape for x in args]
    rank = max(len(shape) + (dim is None) for shape, dim in zip(shapes, dims))
    target = next((dim for shape, dim in zip(shapes, dims) if dim is not None and len(shape) == rank), 0)
    aligned = []
    for x, shape, dim in zip(args, shapes, dims):
        if dim is None:
            aligned.append(batching.broadcast(x, 1, target) if shape else x)
        elif len(shape) == rank:
            aligned.append(batching.moveaxis(x, dim, target))
        else:
            spread = tuple(shape[0] if axis == target else 1 for axis in range(rank))
            aligned.append(hooks.broadcast_in_dim(x, spread, (target,)))
    return aligned, target


class Elementwise(Builtin):
    """A primitive on operands of one dtype, which may be scalars or have axes of size 1 that broadcast.

    - `kinds`: for each operand, the kinds of dtype that it may have.
    - `compute(*numpy_arrays)`: the reference rule.
    - `derivatives`: for each operand, None or `(tangent, out, *operands)` giving its share of the output's tangent.
    - `formula(*operands)` and `complex_formula`: the expansion, for a primitive that the compiler does not know.
    - `result(dtype)`: the output's dtype, where it is not the operands'.
    - `widens`: whether `compute` and `formula` are given narrow dtypes as float32, int8 or uint8.

    Derivatives and formulas work on `Term`s. An `accuracy` parameter is accepted and has no effect.
    """

    elementwise = True

    def __init__(
        self,
        name: str,
        kinds: Sequence[str],
        compute: Rule,
        *derivatives: Rule | None,
        formula: Rule | None = None,
        complex_formula: Rule | None = None,
        result: Callable[[DType], DType] | None = None,
        widens: bool = True,
    ) -> None:
        self.kinds, self.compute, self.derivatives, self.result = kinds, compute, derivatives, result
        self.formula, self.complex_formula = formula, complex_formula
        self.widens = widens
        if formula is not None:
            self.expand = self._expand
        if complex_formula is not None:
            self.expand_complex = self._expand
        super().__init__(name)
        PRIMITIVES[name] = self

    def check_kinds(self, avals: Sequence[ShapedArray]) -> None:
        if len(avals) != len(self.kinds):
            raise TypeError(f"{self.name} takes {len(self.kinds)} operands, but got {len(avals)}.")
        for position, (aval, kinds) in enumerate(zip(avals, self.kinds)):
            if aval.kind not in kinds:
                accepted = ", ".join(_KIND_NAMES[kind] for kind in kinds if kind in _KIND_NAMES)
                place = f" at position {position}" if len(avals) > 1 else ""
                hint = " A float0 array is the gradient of an integer; it holds no values." * (aval.kind == "0")
                name = "float0" if hint else aval.dtype
                raise TypeError(f"{self.name} does not accept dtype {name}{place}. It accepts: {accepted}.{hint}")

    def result_aval(self, avals: Sequence[ShapedArray], dtype: DType, weak_type: bool) -> ShapedArray:
        shape = broadcast_shape(self.name, avals)
        sharding, vma = None, avals[0].vma
        for aval in avals:
            if sharding is None and aval.shape == shape:
                sharding = aval._sharding
            if aval.vma is not vma:
                vma |= aval.vma
        return ShapedArray(shape, dtype, weak_type, sharding=sharding, vma=vma)

    def abstract(self, *avals: ShapedArray, **params: Any) -> ShapedArray:
        self.check_kinds(avals)
        self.check_dtypes(avals)
        dtype = avals[0].dtype if self.result is None else self.result(avals[0].dtype)
        return self.result_aval(avals, dtype, all(aval.weak_type for aval in avals))

    def reference(self, *values: np.ndarray, accuracy: Any = None, **params: Any) -> Any:
        if self.widens and dtypes.wider(values[0].dtype) is not None:
            return self.compute(*map(widen, values), **params)
        return self.compute(*values, **params)

    def _expand(self, *args: Any, accuracy: Any = None, **params: Any) -> Any:
        terms = [Term(x) for x in args]
        dtype = terms[0].dtype
        formula: Any = self.complex_formula if self.complex_formula and terms[0].kind == "c" else self.formula
        if not self.widens or dtypes.wider(dtype) is None:
            return formula(*terms, **params).value
        out = formula(*[x.astype(dtypes.wider(x.dtype) or x.dtype) for x in terms], **params)
        return out.astype(dtype if self.result is None else self.result(dtype)).value

    def share(self, position: int, tangent: Any, out: Any, primals: Sequence[Any], params: dict[str, Any]) -> Any:
        """What one operand's tangent adds to the output's, or None if nothing."""
        rule = self.derivatives[position] if self.derivatives else None
        share = rule and rule(Term(tangent), Term(out), *map(Term, primals), **params)
        return None if share is None else share.value

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], accuracy: Any = None, **params: Any) -> Any:
        out = self.bind(*primals, **params)
        total = None
        for position, tangent in enumerate(tangents):
            if type(tangent) is not ad.Zero:
                share = self.share(position, tangent, out, primals, params)
                if share is not None:
                    total = share if total is None else hooks.add(total, share)
        return out, ad.Zero.from_primal_value(out) if total is None else broadcast_to(total, typeof(out).shape)

    def batch(self, args: Sequence[Any], dims: Sequence[int | None], **params: Any) -> tuple[Any, int | None]:
        if len(args) == 1:
            return self.bind(*args, **params), dims[0]
        aligned, dim = align_batches(args, dims)
        return self.bind(*aligned, **params), dim


class Linear(Elementwise):
    """An elementwise primitive that is linear in some operands.

    `transposes` has, for each operand, None or `(cotangent, *other_operands)` giving its cotangent, to be summed
    over broadcast axes. These rules and the derivatives work on plain arrays, since they run so often.
    """

    def __init__(self, name: str, *args: Any, transposes: Sequence[Rule | None], **options: Any) -> None:
        self.transposes = transposes
        super().__init__(name, *args, **options)

    def share(self, position: int, tangent: Any, out: Any, primals: Sequence[Any], params: dict[str, Any]) -> Any:
        rule = self.derivatives[position]
        return rule and rule(tangent, out, *primals)

    def transpose(self, cotangent: Any, *args: Any, **params: Any) -> list[Any]:
        results: list[Any] = [None] * len(args)
        if type(cotangent) is not ad.Zero:
            for position, x in enumerate(args):
                if type(x) is ad.UndefinedPrimal:
                    rule = self.transposes[position]
                    share = rule and rule(cotangent, *args[:position], *args[position + 1 :])
                    if share is None:
                        raise NotImplementedError(
                            f"This use of {self.name} cannot be transposed, because it is not linear in its inputs. "
                            "A tangent must be a linear function of the input tangents."
                        )
                    results[position] = unbroadcast(share, x.aval.shape)
        return results


def to_bool(dtype: DType) -> DType:
    return dtypes.bool_


def from_scipy(name: str) -> Rule:
    """A reference rule that calls a function of `scipy.special`, which is slow to import, in double precision."""

    def compute(*values: np.ndarray) -> Any:
        import scipy.special

        return getattr(scipy.special, name)(*[x.astype(np.result_type(x, np.float64)) for x in values])

    return compute
