"""`einsum`, and contraction by labelled axes, which the other products use too."""

import functools
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

from cotan import lax
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.sharding import with_out_sharding
from cotan._core.sizes import typical
from cotan._core.source import with_user_line
from cotan._core.typing import DType, DTypeLike, Shape
from cotan.lax._typed import cast, counting, zero_unless
from cotan.numpy._promotion import as_arrays, convert, reject_out

__all__ = ["einsum", "einsum_path"]

# A label is a letter, or for an axis under "..." its position counted from the last of those: -1, -2 and so on.
Labels = tuple[Any, ...]


def _invalid(problem: str) -> ValueError:
    return ValueError(with_user_line(f"einsum: {problem}"))


def _term(text: str, ndim: int | None, spread: int = 0) -> Labels:
    """The labels of one operand of rank `ndim`, or of the output, whose "..." stands for `spread` axes."""
    before, dots, after = text.partition("...")
    if set(before + after) & set(".->"):
        raise _invalid(f"'{text}' may hold only labels and one '...'.")
    if ndim is not None:
        spread = ndim - len(before + after)
        if spread < 0 or (spread and not dots):
            raise _invalid(f"the subscripts '{text}' do not match an operand with {ndim} axes.")
    return (*before, *(range(-spread, 0) if dots else ()), *after)


@functools.lru_cache(maxsize=1024)
def _parse(subscripts: str, shapes: tuple[Shape, ...]) -> tuple[list[Labels], Labels, dict[Any, int]]:
    """The labels of the operands and of the output, and the size that each label stands for."""
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    texts = given.split(",")
    if len(texts) != len(shapes):
        raise _invalid(f"'{subscripts}' has subscripts for {len(texts)} operands, but there are {len(shapes)}.")
    terms = [_term(text, len(shape)) for text, shape in zip(texts, shapes)]
    sizes: dict[Any, int] = {}
    for term, shape in zip(terms, shapes):
        for label, size in zip(term, shape):
            known = sizes.get(label, 1)
            if (1 not in (known, size) and known != size) or shape[term.index(label)] != size:
                raise _invalid(f"the sizes of label {label!r} in '{subscripts}' do not match; the shapes are {shapes}.")
            sizes[label] = size if known == 1 else known
    if not arrow:
        wanted = "..." + "".join(sorted(label for label in sizes if type(label) is str and given.count(label) == 1))
    output = _term(wanted, None, sum(type(label) is int for label in sizes))
    if len(set(output)) != len(output) or not set(output) <= set(sizes):
        raise _invalid(f"each label in the output of '{subscripts}' must occur there once, and also in an input.")
    return terms, output, sizes


def _without_names(subscripts: str) -> tuple[str, tuple[str, ...]]:
    """Subscripts without their named axes, which are letters in braces, and the names that the output lacks."""
    braces = r"\{([^{}]*)\}"
    given, arrow, wanted = subscripts.partition("->")
    used, kept = (set(re.findall(r"\w", "".join(re.findall(braces, side)))) for side in (given, wanted))
    plain = re.sub(braces, "", subscripts)
    if not arrow or not kept <= used or "{" in plain:
        raise _invalid(f"'{subscripts}' needs closed braces, and an output whose named axes all come from an input.")
    return plain, tuple(sorted(used - kept))


def _from_lists(args: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """The subscripts and operands of a call in the form `einsum(a, [0, 1], b, [1, 2], [0, 2])`."""
    lists = [*args[1::2], *[args[-1]] * (len(args) % 2)]
    if not all(isinstance(labels, (list, tuple)) for labels in lists):
        raise TypeError(
            with_user_line("einsum takes a string and then arrays, or each array and then a list of labels.")
        )
    used = sorted({label for labels in lists for label in labels if label is not ...})
    letters = {label: _letter(number) for number, label in enumerate(used)} | {...: "..."}
    texts = ["".join(letters[label] for label in labels) for labels in lists]
    output = "->" + texts.pop() if len(args) % 2 else ""
    return ",".join(texts) + output, args[: 2 * len(texts) : 2]


def _letter(number: int) -> str:
    letters = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
    return letters[number] if number < len(letters) else chr(0x100 + number)


def _total(x: Array, axes: Sequence[int], dtype: DType) -> Array:
    x = cast(x, dtype)
    return lax.reduce_or(x, axes) if dtype == dtypes.bool_ else lax.reduce_sum(x, axes)


def _simplified(x: Array, term: Labels, needed: set[Any], dtype: DType) -> tuple[Array, Labels]:
    """An operand with its diagonals taken, and summed over the labels that nothing else needs."""
    summed = []
    for axis, label in enumerate(term):
        first = term.index(label)
        if first != axis:
            x = zero_unless(lax.eq(counting(x.shape, first), counting(x.shape, axis)), x)
        if first != axis or label not in needed:
            summed.append(axis)
    if not summed:
        return x, term
    return _total(x, summed, dtype), tuple(label for axis, label in enumerate(term) if axis not in summed)


def _multiplied(
    left: tuple[Array, Labels],
    right: tuple[Array, Labels],
    needed: set[Any],
    output: Labels,
    product: Callable[..., Array],
) -> tuple[Array, Labels]:
    """The contraction of two operands, with its axes as near to the order of `output` as `dot_general` can give."""
    shared = [label for label in left[1] if label in right[1]]
    batch = [label for label in output if label in shared]
    batch += [label for label in shared if label in needed and label not in output]
    summed = [label for label in shared if label not in needed]
    free = [[label for label in term if label not in shared] for _, term in (left, right)]
    if free[0] and free[1] and output and output[-1] == free[0][-1]:
        left, right, free = right, left, free[::-1]
    numbers = tuple(tuple(tuple(map(term.index, labels)) for _, term in (left, right)) for labels in (summed, batch))
    return product(left[0], right[0], numbers), (*batch, *free[0], *free[1])


def contract_labelled(
    arrays: Sequence[Array],
    terms: Sequence[Labels],
    output: Labels,
    product: Callable[..., Array],
    dtype: DType,
    path: Sequence[Sequence[int]] | None = None,
) -> Array:
    """Contract arrays whose axes carry labels. An axis of size 1 broadcasts against a longer one of its label."""
    longer = {label for x, term in zip(arrays, terms) for label, size in zip(term, x.shape) if size != 1}
    operands = []
    for x, term in zip(arrays, terms):
        stretched = [axis for axis, size in enumerate(x.shape) if size == 1 and term[axis] in longer]
        if stretched:
            x, term = lax.squeeze(x, stretched), tuple(name for axis, name in enumerate(term) if axis not in stretched)
        operands.append((x, term))

    def needed_by(others: Sequence[tuple[Array, Labels]]) -> set[Any]:
        return set(output).union(*[term for _, term in others])

    for i, operand in enumerate(operands):
        operands[i] = _simplified(*operand, needed_by(operands[:i] + operands[i + 1 :]), dtype)
    for step in path or [range(len(operands))]:
        chosen = [operands[i] for i in sorted(step)]
        operands = [operand for i, operand in enumerate(operands) if i not in step]
        result = chosen.pop(0)
        while chosen:
            result = _multiplied(result, chosen.pop(0), needed_by(operands + chosen), output, product)
        operands.append(result)
    if len(operands) != 1:
        raise _invalid(f"the path {path} leaves {len(operands)} operands uncontracted.")
    x, term = operands[0]
    return x if term == output else lax.transpose(x, [term.index(label) for label in output])


@functools.lru_cache(maxsize=256)
def _best_path(subscripts: str, shapes: tuple[Shape, ...], optimize: Any) -> list[Sequence[int]]:
    import opt_einsum  # slow to import

    terms, output, sizes = _parse(subscripts, shapes)
    letters = {label: _letter(number) for number, label in enumerate(sizes)}
    *texts, result = ("".join(letters[label] for label in term) for term in (*terms, output))
    likely = [tuple(map(typical, shape)) for shape in shapes]
    return opt_einsum.contract_path(f"{','.join(texts)}->{result}", *likely, shapes=True, optimize=optimize)[0]


def einsum(
    subscripts: Any,
    /,
    *operands: Any,
    out: None = None,
    optimize: Any = "auto",
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike = None,
    _dot_general: Callable[..., Array] = lax.dot_general,
    out_sharding: Any = None,
) -> Array:
    """Sum products of the operands as the subscripts say, such as `"bij,bjk->bik"`.

    For three or more operands, `optimize` is a path or the name of one of opt_einsum's strategies for finding one.
    Letters in braces are named axes, as in `"i{k},{k}->i"`.
    """
    if out_sharding is not None:
        return with_out_sharding(
            out_sharding,
            einsum,
            subscripts,
            *operands,
            out=out,
            optimize=optimize,
            precision=precision,
            preferred_element_type=preferred_element_type,
            _dot_general=_dot_general,
        )
    reject_out("einsum", out)
    if not isinstance(subscripts, str):
        subscripts, operands = _from_lists((subscripts, *operands))
    if "{" in subscripts:
        subscripts, summed = _without_names(subscripts)
        options = {"optimize": optimize, "precision": precision, "preferred_element_type": preferred_element_type}
        return lax.psum(einsum(subscripts, *operands, **options), summed)
    arrays = as_arrays("einsum", *operands)
    shapes = tuple(x.shape for x in arrays)
    terms, output, _ = _parse(subscripts, shapes)
    path = None
    if len(arrays) > 2 and isinstance(optimize, (list, tuple)):
        path = [tuple(map(operator.index, step)) for step in optimize if not isinstance(step, str)]
    elif len(arrays) > 2 and optimize:
        path = _best_path(subscripts, shapes, "optimal" if optimize is True else optimize)
    if preferred_element_type is None:
        dtype, weak = dtypes.result_type(*arrays, return_weak_type_flag=True)
        arrays = [cast(x, dtype) for x in arrays]
    else:
        dtype, weak = dtypes.checked(preferred_element_type), False

    def product(lhs: Array, rhs: Array, numbers: Any) -> Array:
        return _dot_general(lhs, rhs, numbers, precision, preferred_element_type=dtype)

    return convert(contract_labelled(arrays, terms, output, product, dtype, path), dtype, weak)


def einsum_path(subscripts: Any, /, *operands: Any, optimize: Any = "auto") -> tuple[list[tuple[int, ...]], Any]:
    """The order in which `einsum` would contract the operands, and a printable account of its cost."""
    import opt_einsum  # slow to import

    if isinstance(optimize, bool):
        count = len(operands) if isinstance(subscripts, str) else (len(operands) + 1) // 2
        optimize = "optimal" if optimize else [(0, 1)] * (count - 1) or [(0,)]
    return opt_einsum.contract_path(subscripts, *operands, optimize=optimize)
