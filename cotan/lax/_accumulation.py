"""Cheaper sums of cotangents in the body of a transposed loop.

Transposing `x[i]` gives an array of zeros with one element set, and transposing `w @ v` gives an outer product. Adding
either to a running total costs the total's size at every step. Here the first becomes an update of the total in
place, and the second is left for one large product after the loop.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cotan._core import hooks
from cotan._core.array import typeof
from cotan._core.jaxpr import JaxprEqn
from cotan._core.sizes import at_most
from cotan._core.trace import concrete_numpy
from cotan.lax._arithmetic import add_any_p
from cotan.lax._call import jit_p
from cotan.lax._dynamic import dynamic_slice_p, dynamic_update_slice_p
from cotan.lax._interpreter import Interpreter

_MOST_TERMS = 16
_PRODUCT_GAIN = 8  # how many times larger than its factors a product must be, for keeping them to pay
_MOST_KEPT_BYTES = 1 << 27  # for the factors of one product, over all the steps


class Product(NamedTuple):
    """A `dot_general`, and the order in which its axes are wanted."""

    eqn: JaxprEqn
    order: tuple[int, ...]

    def over_steps(self, lhs: Any, rhs: Any) -> Any:
        """The sum of the product over the steps, given its factors stacked."""
        contracted, batch = (
            [tuple(axis + 1 for axis in axes) for axes in pair] for pair in self.eqn.params["dimension_numbers"]
        )
        numbers = tuple((0, *axes) for axes in contracted), tuple(batch)
        return hooks.transpose(
            self.eqn.primitive.bind(lhs, rhs, **self.eqn.params | {"dimension_numbers": numbers}), self.order
        )


class _Term(NamedTuple):
    """An update of zeros, or a product, that has not been added to anything yet."""

    eqn: JaxprEqn
    inputs: list[Any]  # for an update, those after the zeros
    product: Product | None = None
    value: Any = None  # of a product

    def added_to(self, total: Any) -> Any:
        if self.product is not None:
            return hooks.add(total, self.value)
        if self.eqn.primitive is not dynamic_update_slice_p:
            return self.eqn.primitive.bind(total, *self.inputs, **self.eqn.params)
        update, *starts = self.inputs
        window = dynamic_slice_p.bind(total, *starts, slice_sizes=typeof(update).shape)
        return dynamic_update_slice_p.bind(total, hooks.add(window, update), *starts)


class Sum:
    """An array, or None for zeros, plus some terms. They are added when something needs the value."""

    def __init__(self, aval: Any, dense: Any = None, terms: Sequence[_Term] = ()) -> None:
        self.aval, self.dense, self.terms = aval, dense, list(terms)

    def value(self) -> Any:
        total = self.dense
        for term in sorted(self.terms, key=lambda term: term.product is None):
            if total is None and term.product is not None:
                total = term.value
            else:
                total = term.added_to(hooks.zeros(self.aval) if total is None else total)
        if total is None:
            return hooks.zeros(self.aval)
        self.dense, self.terms = total, []
        return total

    def plus(self, other: "Sum") -> "Sum":
        if len(self.terms) + len(other.terms) > _MOST_TERMS:
            other.value()
        arrays = [x.dense for x in (self, other) if x.dense is not None]
        dense = hooks.add(*arrays) if len(arrays) == 2 else arrays[0] if arrays else None
        return Sum(self.aval, dense, self.terms + other.terms)

    def without_products(self) -> tuple["Sum", list[tuple[Product, list[Any]]]]:
        products = [(term.product, term.inputs) for term in self.terms if term.product is not None]
        return Sum(self.aval, self.dense, [term for term in self.terms if term.product is None]), products


class Accumulator(Interpreter):
    """Runs a body on `Sum`s. `length` is the number of steps, or None if nothing can be stacked."""

    def __init__(self, length: int | None, sliced: Sequence[Any]) -> None:
        self.length, self.sliced = length, set(map(id, sliced))

    def wrap(self, array: Any) -> Sum:
        return Sum(typeof(array), array)

    def unwrap(self, value: Sum) -> Any:
        return value.value()

    def _worth_keeping(self, factors: list[Any], product: Any) -> bool:
        kept = sum(typeof(x).nbytes for x in factors if id(x) not in self.sliced)
        if self.length is None or at_most(self.length, _PRODUCT_GAIN - 1):
            return False
        if not at_most(self.length * kept, _MOST_KEPT_BYTES):
            return False
        return at_most(256, product.size) and at_most(kept * _PRODUCT_GAIN, product.nbytes)

    def apply(self, eqn: JaxprEqn, inputs: list[Sum]) -> list[Sum]:
        primitive, name = eqn.primitive, eqn.primitive.name
        if primitive is jit_p:
            return self.run(eqn.params["jaxpr"], inputs)
        if primitive is add_any_p and inputs[0].aval.shape == inputs[1].aval.shape:
            return [inputs[0].plus(inputs[1])]
        if name == "broadcast_in_dim" and _is_zero(inputs[0]):
            return [Sum(eqn.outvars[0].aval)]
        if (name == "scatter-add" or primitive is dynamic_update_slice_p) and _is_zero(inputs[0]):
            return [Sum(inputs[0].aval, None, [_Term(eqn, [x.value() for x in inputs[1:]])])]
        if name == "transpose" and inputs[0].dense is None and len(inputs[0].terms) == 1:
            (term,), order = inputs[0].terms, eqn.params["permutation"]
            if term.product is not None:
                product = Product(term.eqn, tuple(term.product.order[axis] for axis in order))
                term = term._replace(product=product, value=hooks.transpose(term.value, order))
                return [Sum(eqn.outvars[0].aval, None, [term])]
        outputs = self.bind(eqn, inputs)
        if name == "dot_general" and self._worth_keeping(factors := [x.value() for x in inputs], typeof(outputs[0])):
            term = _Term(eqn, factors, Product(eqn, tuple(range(typeof(outputs[0]).ndim))), outputs[0])
            return [Sum(eqn.outvars[0].aval, None, [term])]
        return list(map(self.wrap, outputs))


def _is_zero(x: Sum) -> bool:
    if x.terms or x.dense is None:
        return not x.terms
    known = concrete_numpy(x.dense) if x.aval.kind in "fc" and not x.aval.shape else None
    return known is not None and known.tobytes() == bytes(known.nbytes)
