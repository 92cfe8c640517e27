"""Attention in memory linear in the length, with masks that skip whole blocks; and normalisation and softmax.

All of the attention functions, and `nn.dot_product_attention`, are one implementation under different conventions.
"""

from cotan.toolkit.kernels._attention import BlockSizes, SegmentIds, efficient_attention, flash_attention, mha
from cotan.toolkit.kernels._blocks import MaskInfo, process_mask
from cotan.toolkit.kernels._masks import CausalMask, FullMask, LocalMask, Mask, MultiHeadMask, NumpyMask
from cotan.toolkit.kernels._rows import layer_norm, rms_norm, softmax
from cotan.toolkit.kernels._splash import make_splash_mha, make_splash_mqa

__all__ = [
    "BlockSizes",
    "CausalMask",
    "FullMask",
    "LocalMask",
    "Mask",
    "MaskInfo",
    "MultiHeadMask",
    "NumpyMask",
    "SegmentIds",
    "efficient_attention",
    "flash_attention",
    "layer_norm",
    "make_splash_mha",
    "make_splash_mqa",
    "mha",
    "process_mask",
    "rms_norm",
    "softmax",
]
