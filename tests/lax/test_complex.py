"""The complex expansions against NumPy, which follows C99 at branch cuts and does not overflow early."""

import numpy as np
import pytest
import scipy.special

import cotan
from cotan import lax

UNARY = {
    **{name: getattr(np, name) for name in "abs sign sqrt exp exp2 expm1 log sin cos tan sinh cosh tanh".split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in "sin cos tan sinh cosh tanh".split()},
    "log1p": scipy.special.log1p,
    "rsqrt": lambda z: 1 / np.sqrt(z),
    "logistic": lambda z: np.where(z.real < 0, np.exp(z) / (1 + np.exp(z)), 1 / (1 + np.exp(-z))),
}
BINARY = {"mul": np.multiply, "div": np.divide, "max": np.maximum, "min": np.minimum, "pow": np.power}


@pytest.fixture(autouse=True)
def wide_and_quiet():
    with cotan.enable_x64(True), np.errstate(all="ignore"):
        yield


def plane(sizes, dtype):
    """Every pair of parts, with both signs of zero."""
    parts = np.concatenate([sizes, np.negative(sizes)])
    z = np.empty((parts.size, parts.size), dtype)
    z.real, z.imag = parts[:, None], parts
    return z.ravel()


def assert_close_in_norm(got, expected, args, slack):
    got = np.asarray(got)
    info = np.finfo(got.dtype)
    finite = np.isfinite(expected.astype(got.dtype))
    error = abs(got / 4 - expected / 4) / np.maximum(abs(expected / 4), info.smallest_normal)
    wrong = finite & ~(error <= slack * info.eps)
    assert not wrong.any(), [x[wrong][:5] for x in (*args, got, expected)]


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", UNARY)
def test_unary(name, compiled, dtype):
    info = np.finfo(dtype)
    sizes = [
        0,
        info.smallest_normal,
        1e-20,
        1e-5,
        0.3,
        0.6,
        0.8,
        1 - 1e-6,
        1,
        1.001,
        2,
        7,
        30,
        80,
        np.log(info.max) + 0.2,
    ]
    z = plane([*sizes, *([] if name == "exp2" else [1e9, 1e19, info.max * 0.6])], dtype)
    function = cotan.jit(getattr(lax, name)) if compiled else getattr(lax, f"{name}_p").expand_complex
    # The phase of exp2 is a rounded product.
    assert_close_in_norm(function(z), UNARY[name](z.astype(np.complex128)), [z], 600 if name == "exp2" else 10)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", BINARY)
def test_binary(name, compiled, dtype):
    sizes = [0, 0.3, 1, 2.5] + ([1e-30, 1e30] if name == "div" else [])
    z, w = (grid.ravel() for grid in np.meshgrid(plane(sizes, dtype), plane(sizes, dtype)))
    function = cotan.jit(getattr(lax, name)) if compiled else getattr(lax, f"{name}_p").expand_complex
    assert_close_in_norm(function(z, w), BINARY[name](z.astype(np.complex128), w), [z, w], 16)


@pytest.mark.parametrize("name", "abs sqrt exp log asin acos asinh acosh atanh tanh".split())
def test_infinite_parts(name):
    z = plane([0, 1, np.inf], np.complex128)
    if name in ("exp", "tanh"):
        z = z[np.isfinite(z.imag)]
    got, expected = np.asarray(getattr(lax, f"{name}_p").expand_complex(z)), UNARY[name](z)
    np.testing.assert_allclose([got.real, got.imag], [expected.real, expected.imag], rtol=1e-14)
