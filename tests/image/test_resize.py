import numpy as np
import pytest
from oracle import check, check_error
from primitive_checks import check_derivatives, sample

import cotan
import cotan.image

METHODS = ["bilinear", "cubic", "cubic-pytorch", "lanczos3", "lanczos5", "area"]


@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("method", ["nearest", *METHODS])
def test_resize(method, antialias):
    check(lambda m, x: m.image.resize(x, (4, 12, 7, 2), method, antialias), sample((11, 4, 5, 2)))


@pytest.mark.parametrize("dtype", [np.uint8, np.float16])
@pytest.mark.parametrize("method", ["nearest", "linear"])
def test_resize_dtypes(method, dtype):
    check(lambda m, x: m.image.resize(x, (3, 5), method), sample((4, 3), dtype))


@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("method", METHODS)
def test_scale_and_translate(method, antialias):
    def warp(m, x, scale, shift):
        return m.image.scale_and_translate(x, (9, 2, 6), (0, 2), scale, shift, method, antialias)

    args = sample((5, 2, 8)), np.float32([1.43, 0.61]), np.float32([1.27, -0.33])
    check(warp, *args)
    check_derivatives(lambda *args: warp(cotan, *args), *args, order=1)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.image.resize(x, (2,), "linear"),
        lambda m, x: m.image.resize(x, (2, 2), "smooth"),
        lambda m, x: m.image.scale_and_translate(x, (2, 2), (0, 1), x[0], x[0], "nearest"),
    ],
)
def test_errors(function):
    check_error(function, sample((3, 2)))
