"""The bit-level conversions of the small dtypes, against ml_dtypes."""

import numpy as np
import pytest

from cotan import lax
from cotan._core import dtypes, narrow_types
from cotan.lax._algorithms.narrow_dtypes import decode, encode

SMALL = [dtype for dtype in map(np.dtype, narrow_types.KINDS) if dtypes.is_small(dtype)]
SMALL_FLOATS = [dtype for dtype in SMALL if dtypes.is_inexact(dtype)]
SMALL_INTEGERS = [dtype for dtype in SMALL if dtypes.is_integer(dtype)]


def patterns(dtype):
    return np.arange(1 << dtypes.itemsize_bits(dtype)).astype(np.uint8)


@pytest.mark.parametrize("dtype", SMALL, ids=str)
def test_every_pattern_decodes(dtype):
    got = np.asarray(decode(patterns(dtype), dtype))
    expected = patterns(dtype).view(dtype).astype({"f": np.float32, "i": np.int8, "u": np.uint8}[dtypes.kind(dtype)])
    np.testing.assert_array_equal(got, expected, strict=True)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


@pytest.mark.parametrize("dtype", SMALL_FLOATS, ids=str)
def test_floats_encode(dtype):
    # Every bfloat16 and its two float32 neighbours: that has each tie, and both sides of it.
    values = ((np.arange(1 << 16) << 16)[:, None] + [-1, 0, 1]).astype(np.uint32).view(np.float32).ravel()
    with np.errstate(all="ignore"):
        expected = values.astype(dtype).view(np.uint8)
    if dtype.name == "float8_e8m0fnu":
        # These are nearest to 2**-127, but ml_dtypes before 0.7 rounds them up.
        expected[(values > 2.0**-127) & (values < 1.5 * 2.0**-127)] = 0
    np.testing.assert_array_equal(encode(values, dtype), expected, strict=True)


@pytest.mark.parametrize("dtype", SMALL_INTEGERS, ids=str)
def test_integers_wrap_and_floats_saturate(dtype):
    whole, info = np.arange(-300, 300, dtype=np.int32), dtypes.iinfo(dtype)
    np.testing.assert_array_equal(encode(whole, dtype), whole.astype(dtype).view(np.uint8))
    floats = np.float32([*(whole * 0.7), np.inf, -np.inf, np.nan])
    expected = np.clip(np.nan_to_num(floats), info.min, info.max).astype(np.int8).astype(dtype).view(np.uint8)
    np.testing.assert_array_equal(encode(floats, dtype), expected)
    np.testing.assert_array_equal(np.asarray(lax.convert_element_type(floats, dtype)).view(np.uint8), expected)
