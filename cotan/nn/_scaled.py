"""Products of block-scaled operands: narrow floats that share a scale with their neighbours (OCP Microscaling)."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike, DTypeLike


@dataclasses.dataclass
class BlockScaleConfig:
    """How to quantise one operand of `scaled_dot_general`."""

    mode: str
    block_size: int
    data_type: DTypeLike
    scale_type: DTypeLike
    global_scale: Array | None
    infer_only: bool = False


def get_scaled_dot_general_config(mode: str, global_scale: Array | None = None) -> BlockScaleConfig:
    """The settings of the format 'mxfp8' or 'nvfp4'. The second multiplies every block's scale by `global_scale`."""
    import ml_dtypes

    if mode == "mxfp8":
        return BlockScaleConfig(mode, 32, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu, None)
    if mode != "nvfp4":
        raise ValueError(with_user_line(f"Unsupported mode: {mode!r}. Use 'mxfp8' or 'nvfp4'."))
    scale = jnp.ones((1,), np.float32) if global_scale is None else global_scale
    return BlockScaleConfig(mode, 16, ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn, scale)


def _rescaled(name: str, x: ArrayLike, scales: ArrayLike) -> Array:
    x, scales = jnp.asarray(x, np.float32), jnp.asarray(scales, np.float32)
    if x.ndim != 3 or scales.ndim != 3 or x.shape[:2] != scales.shape[:2] or x.shape[2] % (scales.shape[2] or math.inf):
        raise ValueError(
            with_user_line(
                f"scaled_matmul needs a {name} of shape (B, M, K) and scales (B, M, a divisor of K), "
                f"got {x.shape} and {scales.shape}."
            )
        )
    return x * jnp.repeat(scales, x.shape[2] // max(scales.shape[2], 1), 2)


def scaled_matmul(
    lhs: Array, rhs: Array, lhs_scales: Array, rhs_scales: Array, preferred_element_type: DTypeLike = np.float32
) -> Array:
    """The product (B, M, N) of `lhs` (B, M, K) and `rhs` (B, N, K), each with a scale for every block along K."""
    lhs, rhs = _rescaled("lhs", lhs, lhs_scales), _rescaled("rhs", rhs, rhs_scales)
    if lhs.shape[::2] != rhs.shape[::2]:
        raise ValueError(with_user_line(f"scaled_matmul needs equal B and K, got shapes {lhs.shape} and {rhs.shape}."))
    return lax.dot_general(lhs, rhs, (((2,), (2,)), ((0,), (0,)))).astype(preferred_element_type)


def _rounded(x: ArrayLike, contracted: Sequence[int], config: BlockScaleConfig) -> Array:
    """`x` rounded to a block-scaled format along the contracted axes. Derivatives pass straight through."""
    x = jnp.asarray(x, np.float32)
    last = tuple(range(-len(contracted), 0))
    moved = jnp.moveaxis(lax.stop_gradient(x), tuple(contracted), last)
    if (length := math.prod(x.shape[axis] for axis in contracted)) % config.block_size:
        raise ValueError(
            with_user_line(f"{config.mode} needs a multiple of {config.block_size} to sum over, got {length}.")
        )
    blocks, largest = moved.reshape(-1, config.block_size), float(dtypes.finfo(config.data_type).max)
    scale = jnp.max(jnp.abs(blocks), 1, keepdims=True) / largest
    if config.global_scale is None:
        fraction, exponent = jnp.frexp(scale)  # The scale is a power of two, rounded up so that nothing overflows.
        scale = jnp.ldexp(np.float32(1), jnp.maximum(jnp.where(fraction == 0.5, exponent - 1, exponent), -126))
    else:
        common, info = jnp.reshape(config.global_scale, ()), dtypes.finfo(config.scale_type)
        scale = jnp.clip(scale / common, float(info.smallest_subnormal), float(info.max))
        scale = scale.astype(config.scale_type).astype(np.float32) * common
    rounded = jnp.clip(blocks / scale, -largest, largest).astype(config.data_type).astype(np.float32) * scale
    return lax.stop_gradient(jnp.moveaxis(rounded.reshape(moved.shape), last, tuple(contracted))) + (
        x - lax.stop_gradient(x)
    )


def scaled_dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: Any,
    preferred_element_type: DTypeLike = np.float32,
    configs: Sequence[BlockScaleConfig] | None = None,
    implementation: str | None = None,
) -> Array:
    """`lax.dot_general` of operands that are first quantised by `configs[0]` and `configs[1]`, if those are given."""
    if configs is None:
        return lax.dot_general(lhs, rhs, dimension_numbers, preferred_element_type=preferred_element_type)
    lhs, rhs = map(_rounded, (lhs, rhs), dimension_numbers[0], configs)
    return lax.dot_general(lhs, rhs, dimension_numbers).astype(preferred_element_type)
