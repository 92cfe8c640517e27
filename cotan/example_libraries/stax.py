"""Networks as compositions of layers.

A layer is two functions: `init(key, input_shape)` gives (output shape, parameters), and `apply(parameters, inputs)`
gives the outputs. A layer that draws random numbers takes its key as `rng=`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from cotan import lax, random
from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.avals import ShapeDtypeStruct
from cotan._core.source import with_user_line
from cotan._core.typing import Shape
from cotan._transforms.jit import eval_shape
from cotan.nn import elu, gelu, leaky_relu, log_softmax, relu, selu, sigmoid, softmax, softplus, standardize
from cotan.nn.initializers import glorot_normal, normal, ones, zeros

__all__ = [
    "AvgPool",
    "BatchNorm",
    "Conv",
    "Conv1DTranspose",
    "ConvTranspose",
    "Dense",
    "Dropout",
    "Elu",
    "Exp",
    "FanInConcat",
    "FanInSum",
    "FanOut",
    "Flatten",
    "Gelu",
    "GeneralConv",
    "GeneralConvTranspose",
    "Identity",
    "LeakyRelu",
    "LogSoftmax",
    "MaxPool",
    "Relu",
    "Selu",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "SumPool",
    "Tanh",
    "elementwise",
    "elu",
    "gelu",
    "glorot",
    "glorot_normal",
    "leaky_relu",
    "log_softmax",
    "logsoftmax",
    "normal",
    "ones",
    "parallel",
    "randn",
    "relu",
    "selu",
    "serial",
    "shape_dependent",
    "sigmoid",
    "softmax",
    "softplus",
    "standardize",
    "zeros",
]

Layer: TypeAlias = tuple[Callable[..., Any], Callable[..., Any]]

glorot, randn, logsoftmax = glorot_normal, normal, log_softmax
_DENSE_WEIGHTS, _DENSE_BIAS, _CONV_BIAS = glorot_normal(), normal(), normal(1e-6)


def _without_parameters(
    function: Callable[[Any], Any], output_shape: Callable[[Any], Any] = lambda shape: shape
) -> Layer:
    return lambda rng, input_shape: (output_shape(input_shape), ()), lambda params, inputs, **kwargs: function(inputs)


def _shape_after(
    function: Callable[..., Array], input_shape: Shape, batch_axes: tuple[int, int], *others: Shape
) -> Shape:
    """The shape of a function's result. The batch's size is only passed on, so it may be -1."""
    before, after = batch_axes
    one = (*input_shape[:before], 1, *input_shape[before + 1 :])
    shape = eval_shape(function, *[ShapeDtypeStruct(sizes, np.float32) for sizes in (one, *others)]).shape
    return (*shape[:after], input_shape[before], *shape[after + 1 :])


def Dense(out_dim: int, W_init: Any = _DENSE_WEIGHTS, b_init: Any = _DENSE_BIAS) -> Layer:
    """An affine map of the last axis."""

    def init(rng: Array, input_shape: Shape) -> Any:
        weight_key, bias_key = random.split(rng)
        *leading, width = input_shape
        return (*leading, out_dim), (W_init(weight_key, (width, out_dim)), b_init(bias_key, (out_dim,)))

    return init, lambda params, inputs, **kwargs: jnp.dot(inputs, params[0]) + params[1]


def _convolution(convolve: Any, layouts: Any, channels: int, window: Shape, weights: Any, bias: Any) -> Layer:
    source, kernel, result = layouts
    weights = weights or glorot_normal(kernel.index("I"), kernel.index("O"))

    def init(rng: Array, input_shape: Shape) -> Any:
        sizes = dict(zip((axis for axis in kernel if axis not in "IO"), window))
        sizes |= {"I": input_shape[source.index("C")], "O": channels}
        kernel_shape = tuple(sizes[axis] for axis in kernel)
        bias_shape = tuple(channels if axis == "C" else 1 for axis in result)
        weight_key, bias_key = random.split(rng)
        shape = _shape_after(convolve, input_shape, (source.index("N"), result.index("N")), kernel_shape)
        return shape, (weights(weight_key, kernel_shape), bias(bias_key, bias_shape))

    return init, lambda params, inputs, **kwargs: convolve(inputs, params[0]) + params[1]


def _convolution_layer(operation: Callable[..., Array], name: str, doc: str) -> Callable[..., Layer]:
    def layer(
        dimension_numbers: tuple[str, str, str],
        out_chan: int,
        filter_shape: Shape,
        strides: Shape | None = None,
        padding: Any = "VALID",
        W_init: Any = None,
        b_init: Any = _CONV_BIAS,
    ) -> Layer:
        def convolve(x: Array, kernel: Array) -> Array:
            return operation(
                x, kernel, strides or (1,) * len(filter_shape), padding, dimension_numbers=dimension_numbers
            )

        return _convolution(convolve, dimension_numbers, out_chan, filter_shape, W_init, b_init)

    layer.__name__, layer.__qualname__, layer.__doc__ = name, name, doc
    return layer


GeneralConv = _convolution_layer(lax.conv_general_dilated, "GeneralConv", "A convolution in any layout, plus a bias.")
GeneralConvTranspose = _convolution_layer(lax.conv_transpose, "GeneralConvTranspose", "A transposed `GeneralConv`.")
Conv = functools.partial(GeneralConv, ("NHWC", "HWIO", "NHWC"))
ConvTranspose = functools.partial(GeneralConvTranspose, ("NHWC", "HWIO", "NHWC"))
Conv1DTranspose = functools.partial(GeneralConvTranspose, ("NHC", "HIO", "NHC"))
Conv.__doc__ = "A `GeneralConv` of images whose channels come last."
ConvTranspose.__doc__ = "A `GeneralConvTranspose` of images whose channels come last."
Conv1DTranspose.__doc__ = "A `GeneralConvTranspose` of sequences whose channels come last."


def BatchNorm(
    axis: Any = (0, 1, 2),
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
    beta_init: Any = zeros,
    gamma_init: Any = ones,
) -> Layer:
    """Standardise over `axis` with the batch's own statistics, then apply a learned scale and offset."""
    axes = tuple(axis) if isinstance(axis, Sequence) else (axis,)

    def init(rng: Array, input_shape: Shape) -> Any:
        shape = tuple(map(int, np.delete(input_shape, axes)))
        offset_key, scale_key = random.split(rng)
        return input_shape, (
            beta_init(offset_key, shape) if center else (),
            gamma_init(scale_key, shape) if scale else (),
        )

    def apply(params: Any, x: Array, **kwargs: Any) -> Array:
        x = standardize(x, axes, epsilon=epsilon)
        x = x * jnp.expand_dims(params[1], axes) if scale else x
        return x + jnp.expand_dims(params[0], axes) if center else x

    return init, apply


def elementwise(fun: Callable[..., Array], **fun_kwargs: Any) -> Layer:
    """The layer that applies a function which keeps its input's shape."""
    return _without_parameters(functools.partial(fun, **fun_kwargs))


Elu, Exp, Gelu, LeakyRelu, Relu, Selu = map(elementwise, (elu, jnp.exp, gelu, leaky_relu, relu, selu))
LogSoftmax, Sigmoid, Softmax, Softplus, Tanh = map(elementwise, (log_softmax, sigmoid, softmax, softplus, jnp.tanh))
Identity = _without_parameters(lambda x: x)
Flatten = _without_parameters(lambda x: jnp.reshape(x, (len(x), -1)), lambda shape: (shape[0], math.prod(shape[1:])))
FanInSum = _without_parameters(sum, lambda shapes: shapes[0])


def _pool(reduce: Callable[..., Array], window: Shape, strides: Shape | None, padding: Any, spec: str | None) -> Layer:
    layout = spec or f"N{'.' * len(window)}C"

    def all_axes(spatial: Shape) -> Shape:
        sizes = iter(spatial)
        return tuple(1 if axis in "NC" else next(sizes) for axis in layout)

    def pool(x: Array) -> Array:
        return reduce(x, all_axes(window), all_axes(strides or (1,) * len(window)), padding)

    return _without_parameters(pool, lambda shape: _shape_after(pool, shape, (layout.index("N"),) * 2))


def _window_sums(x: Array, *windows: Any) -> Array:
    return lax.reduce_window(x, 0.0, lax.add, *windows)


def MaxPool(
    window_shape: Shape, strides: Shape | None = None, padding: Any = "VALID", spec: str | None = None
) -> Layer:
    """The largest element of each window. `spec` is the layout, such as 'NCHW'; by default channels are last."""
    return _pool(
        lambda x, *windows: lax.reduce_window(x, -math.inf, lax.max, *windows), window_shape, strides, padding, spec
    )


def SumPool(
    window_shape: Shape, strides: Shape | None = None, padding: Any = "VALID", spec: str | None = None
) -> Layer:
    """The sum of each window. The arguments are those of `MaxPool`."""
    return _pool(_window_sums, window_shape, strides, padding, spec)


def AvgPool(
    window_shape: Shape, strides: Shape | None = None, padding: Any = "VALID", spec: str | None = None
) -> Layer:
    """The mean of each window, not counting padding. The arguments are those of `MaxPool`."""

    def means(x: Array, *windows: Any) -> Array:
        return _window_sums(x, *windows) / _window_sums(jnp.ones_like(x), *windows)

    return _pool(means, window_shape, strides, padding, spec)


def FanOut(num: int) -> Layer:
    """A list of `num` copies of the input, for `parallel`."""
    return _without_parameters(lambda x: [x] * num, lambda shape: [shape] * num)


def FanInConcat(axis: int = -1) -> Layer:
    """A list of inputs joined along `axis`."""

    def joined(shapes: Sequence[Shape]) -> Shape:
        shape = list(shapes[0])
        shape[axis] = sum(each[axis] for each in shapes)
        return tuple(shape)

    return _without_parameters(lambda inputs: jnp.concatenate(inputs, axis), joined)


def Dropout(rate: float, mode: str = "train") -> Layer:
    """In mode 'train', keep each element with probability `rate`, scaled to keep the mean, and zero the others."""

    def apply(params: Any, inputs: Array, rng: Array | None = None, **kwargs: Any) -> Array:
        if rng is None:
            raise ValueError(with_user_line("Dropout needs a key: call `apply(params, inputs, rng=key)`."))
        return jnp.where(random.bernoulli(rng, rate, inputs.shape), inputs / rate, 0) if mode == "train" else inputs

    return Identity[0], apply


def _keys_for(layers: Sequence[Layer], rng: Array | None) -> Any:
    return [None] * len(layers) if rng is None else random.split(rng, len(layers))


def serial(*layers: Layer) -> Layer:
    """The layers one after another."""

    def init(rng: Array, input_shape: Any) -> Any:
        shape, params = input_shape, []
        for start, _ in layers:
            rng, key = random.split(rng)
            shape, own = start(key, shape)
            params.append(own)
        return shape, params

    def apply(params: Any, inputs: Any, rng: Array | None = None, **kwargs: Any) -> Any:
        for (_, run), own, key in zip(layers, params, _keys_for(layers, rng), strict=True):
            inputs = run(own, inputs, rng=key, **kwargs)
        return inputs

    return init, apply


def parallel(*layers: Layer) -> Layer:
    """Each layer on its own one of a list of inputs."""

    def init(rng: Array, input_shape: Sequence[Shape]) -> Any:
        made = [start(key, shape) for (start, _), key, shape in zip(layers, _keys_for(layers, rng), input_shape)]
        return tuple(zip(*made))

    def apply(params: Any, inputs: Sequence[Any], rng: Array | None = None, **kwargs: Any) -> list[Any]:
        each = zip(layers, params, inputs, _keys_for(layers, rng), strict=True)
        return [run(own, x, rng=key, **kwargs) for (_, run), own, x, key in each]

    return init, apply


def shape_dependent(make_layer: Callable[[Shape], Layer]) -> Layer:
    """The layer that `make_layer(input_shape)` gives, made once that shape is known."""
    return (
        lambda rng, input_shape: make_layer(input_shape)[0](rng, input_shape),
        lambda params, inputs, **kwargs: make_layer(inputs.shape)[1](params, inputs, **kwargs),
    )
