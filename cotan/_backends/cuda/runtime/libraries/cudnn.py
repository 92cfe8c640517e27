"""Convolutions and fused attention, by cuDNN. What it has no kernel for is left to generated code."""

import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cotan import lax
from cotan._backends.cuda import plan
from cotan._backends.cuda.runtime.card import Card
from cotan._backends.cuda.runtime.libraries import binding
from cotan._backends.cuda.runtime.libraries.binding import Call, handle_for, routine
from cotan._core.array import typeof
from cotan._core.typing import Shape
from cotan.lax._convolution import conv_general_dilated_p
from cotan.lax._shapes import inverse_permutation

_TYPES = {"float16": "HALF", "bfloat16": "BFLOAT16", "float32": "FLOAT", "float64": "DOUBLE"}
_LARGEST = 2**31 - 1  # elements of a tensor
_HEADS_SECOND = (0, 2, 1, 3)


class _Unsupported(Exception):
    """cuDNN has no kernel for the problem."""


def frontend() -> Any:
    for name in "cudart", "nvrtc", "cudnn":  # the front end and cuDNN look for the first two by name
        binding.load(name)
    try:
        return importlib.import_module("cudnn")
    except ImportError as error:
        raise binding.missing("cudnn", error) from None


def _layout(shape: Shape, order: Sequence[int]) -> tuple[list[int], list[int]]:
    """The sizes and strides of a row-major array, with its axes in the order that cuDNN names them."""
    return [shape[axis] for axis in order], [math.prod(shape[axis + 1 :]) for axis in order]


def _prepare(card: Card, dtype: str, describe: Callable[[Any, Any], list[Any]], tensor_cores: bool = True) -> Call:
    """`describe(cudnn, graph)` adds the operation, and lists its tensors in the order of the routine's operands."""
    cudnn = frontend()
    handle = handle_for(card, "cudnn", cudnn.create_handle)
    stored, sums = (getattr(cudnn.data_type, _TYPES[x]) for x in (dtype, dtype if dtype == "float64" else "float32"))
    graph = cudnn.pygraph(io_data_type=stored, intermediate_data_type=sums, compute_data_type=sums, handle=handle)
    tensors = describe(cudnn, graph)
    inexact = [cudnn.numerical_note.DOWN_CONVERT_INPUTS, cudnn.numerical_note.REDUCED_PRECISION_REDUCTION]
    try:
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        graph.deselect_numeric_notes(inexact if tensor_cores else [*inexact, cudnn.numerical_note.TENSOR_CORE])
        graph.check_support()
        graph.build_plans()
    except cudnn.cudnnGraphNotSupportedError as error:
        raise _Unsupported from error

    def run(pointers: list[int], workspace: int, stream: int) -> None:
        cudnn.set_stream(handle=handle, stream=stream)
        graph.execute(dict(zip(tensors, pointers, strict=True)), workspace, handle=handle)

    return Call(run, graph.get_workspace_size())


def _is_supported(card: Card, name: str, prepare: Callable[..., Call], options: tuple[Any, ...]) -> bool:
    try:
        with card:
            card.remembered(plan.Routine(name, options), lambda: prepare(card, *options))
    except _Unsupported:
        return False
    return True


def _as_output(tensor: Any, layout: tuple[list[int], list[int]]) -> Any:
    return tensor.set_output(True).set_dim(layout[0]).set_stride(layout[1])


def prepare_convolution(
    card: Card, operation: str, dtype: str, shapes: Sequence[Shape], window: Sequence[Shape], tensor_cores: int
) -> Call:
    """`window` is the padding, stride and dilation. The two operands and the result have their channels last."""
    rank = len(shapes[0])
    *inputs, output = (_layout(shape, (0, rank - 1, *range(1, rank - 1))) for shape in shapes)

    def describe(cudnn: Any, graph: Any) -> list[Any]:
        operands = [graph.tensor(dim=sizes, stride=strides) for sizes, strides in inputs]
        padding, stride, dilation = map(list, window)
        result = getattr(graph, operation)(*operands, padding=padding, stride=stride, dilation=dilation)
        return [*operands, _as_output(result, output)]

    return _prepare(card, dtype, describe, bool(tensor_cores))


def _padded(x: Any, edges: Sequence[tuple[int, int]]) -> Any:
    return lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *[(low, high, 0) for low, high in edges], (0, 0, 0)])


def _split_padding(x: Any, edges: Sequence[tuple[int, int]]) -> tuple[Any, Shape]:
    """cuDNN pads both ends alike, so the difference is added here."""
    common = tuple(max(min(pair), 0) for pair in edges)
    return _padded(x, [(low - both, high - both) for (low, high), both in zip(edges, common)]), common


def _swap_ends(x: Any) -> Any:
    return lax.transpose(x, (x.ndim - 1, *range(1, x.ndim - 1), 0))


def _channels_last(call: Callable[..., Any], x: Any, w: Any, shape: Shape, params: dict[str, Any]) -> Any:
    """A convolution as whichever of cuDNN's three operations it came from: the derivatives are convolutions too."""
    strides, spread, edges = params["window_strides"], params["rhs_dilation"], params["padding"]
    reach = [(size - 1) * step for size, step in zip(w.shape[1:-1], spread)]
    groups = params["feature_group_count"]
    if max(params["lhs_dilation"]) > 1:
        if max(strides) > 1 or params["batch_group_count"] > 1:
            return None
        common = tuple(min(max(far - max(pair), 0), far) for far, pair in zip(reach, edges))
        sizes = [
            (n - 1) * s + far + 1 - 2 * p for n, s, far, p in zip(x.shape[1:], params["lhs_dilation"], reach, common)
        ]
        by_group = lax.reshape(lax.rev(w, range(1, w.ndim - 1)), (groups, w.shape[0] // groups, *w.shape[1:]))
        turned = lax.transpose(by_group, (0, w.ndim, *range(2, w.ndim), 1))
        weights = lax.reshape(turned, (x.shape[-1], *turned.shape[2:]))
        out = call("conv_dgrad", x, weights, (shape[0], *sizes, shape[-1]), common, params["lhs_dilation"], spread)
        left_over = [(low - far + p, high - far + p) for (low, high), far, p in zip(edges, reach, common)]
        return None if out is None else _padded(out, left_over)
    if groups == 1 and (params["batch_group_count"] > 1 or math.prod(w.shape[1:-1]) > math.prod(shape[1:-1])):
        read = [(n - 1) * stride + far + 1 for n, stride, far in zip(shape[1:], strides, reach)]
        x, common = _split_padding(x, [(low, end - n - low) for (low, _), end, n in zip(edges, read, x.shape[1:])])
        out = call(
            "conv_wgrad", _swap_ends(x), _swap_ends(w), (shape[-1], *shape[1:-1], shape[0]), common, spread, strides
        )
        return None if out is None else _swap_ends(out)
    x, common = _split_padding(x, edges)
    return call("conv_fprop", x, w, shape, common, strides, spread)


def convolution(card: Card, lhs: Any, rhs: Any, **params: Any) -> Any:
    out = conv_general_dilated_p.abstract(typeof(lhs), typeof(rhs), **params)
    dtype, sizes = typeof(lhs).dtype, (typeof(lhs).size, typeof(rhs).size, out.size)
    if (
        dtype.name not in _TYPES
        or out.dtype != dtype
        or not 3 <= out.ndim <= 5
        or not 0 < min(sizes) <= max(sizes) <= _LARGEST
    ):
        return NotImplemented
    precision = params["precision"]  # all but the highest allow TF32
    rounds = precision is None or (type(precision) is tuple and lax.Precision.HIGHEST not in precision)

    def call(operation: str, a: Any, b: Any, shape: Shape, *window: Shape) -> Any:
        shapes = a.shape, b.shape, shape
        if not all(map(math.prod, shapes)):
            return None
        if len(shape) == 3:  # cuDNN wants two spatial axes or more
            shapes = tuple((first, 1, *rest) for first, *rest in shapes)
            window = tuple((one, *given) for one, given in zip((0, 1, 1), window))
        options = operation, dtype.name, shapes, tuple(map(tuple, window)), int(rounds or dtype.name != "float32")
        if not _is_supported(card, "convolution", prepare_convolution, options):
            return None
        return routine("convolution", options, [a, b], (shape, dtype))[0]

    *inputs, order = [(spec[0], *spec[2:], spec[1]) for spec in params["dimension_numbers"]]
    x, w = map(lax.transpose, (lhs, rhs), inputs)
    result = _channels_last(call, x, w, tuple(out.shape[axis] for axis in order), params)
    return NotImplemented if result is None else lax.transpose(result, inverse_permutation(order))


def prepare_attention(
    card: Card, dtype: str, query: Shape, key: Shape, scale: float, causal: int, backward: int
) -> Call:
    queries, keys = _layout(query, _HEADS_SECOND), _layout(key, _HEADS_SECOND)
    sums = _layout((query[0], query[2], query[1], 1), range(4))

    def describe(cudnn: Any, graph: Any) -> list[Any]:
        def tensor(layout: tuple[list[int], list[int]]) -> Any:
            return graph.tensor(dim=layout[0], stride=layout[1])

        inputs = list(map(tensor, (queries, keys, keys)))
        if not backward:
            out, statistics = graph.sdpa(*inputs, generate_stats=True, attn_scale=scale, use_causal_mask=bool(causal))
            return [
                *inputs,
                _as_output(out, queries),
                _as_output(statistics, sums).set_data_type(cudnn.data_type.FLOAT),
            ]
        inputs += [tensor(queries), tensor(queries), tensor(sums).set_data_type(cudnn.data_type.FLOAT)]
        results = graph.sdpa_backward(*inputs, attn_scale=scale, use_causal_mask=bool(causal))
        return [*inputs, *map(_as_output, results, (queries, keys, keys))]

    return _prepare(card, dtype, describe)


def attention(card: Card, *args: Any, scale: float, causal: bool) -> Any:
    """Either of the primitives in `lax/_attention.py`."""
    query, key, value = map(typeof, args[:3])
    backward, (batch, length, heads, _) = len(args) > 3, query.shape
    options = query.dtype.name, query.shape, key.shape, scale, int(causal), int(backward)
    if query.dtype.name not in ("float16", "bfloat16") or key.shape != value.shape or not (query.size and key.size):
        return NotImplemented
    if not _is_supported(card, "attention", prepare_attention, options):
        return NotImplemented
    results = [(x.shape, x.dtype) for x in ((query, key, value) if backward else (query,))]
    return routine("attention", options, args, *results, *[((batch, heads, length), np.float32)] * (not backward))
