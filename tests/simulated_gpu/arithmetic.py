"""PTX's arithmetic on NumPy arrays, after NVIDIA's description of the instruction set."""

import operator

import ml_dtypes
import numpy as np

from cotan.lax._arithmetic import fma_p

TYPES = {
    f"{kind}{8 * size}": np.dtype(f"{'i' if kind == 's' else 'u'}{size}") for kind in "bus" for size in (1, 2, 4, 8)
}
TYPES |= {"pred": np.dtype(bool), "f16": np.dtype("f2"), "f32": np.dtype("f4"), "f64": np.dtype("f8")}
TYPES["bf16"] = np.dtype(ml_dtypes.bfloat16)
U32 = TYPES["u32"]
_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_ORDERS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_ORDERS |= {"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge}


def unsigned(dtype):
    return np.dtype(f"u{dtype.itemsize}")


def _doubled(dtype):
    return np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")


def _high_product(a, b):
    if a.itemsize < 8:
        return (a.astype(_doubled(a.dtype)) * b >> 8 * a.itemsize).astype(a.dtype)
    x, y = a.view("u8"), b.view("u8")
    middle = (x >> 32) * (y & 0xFFFFFFFF) + ((x & 0xFFFFFFFF) * (y & 0xFFFFFFFF) >> 32)
    high = (x >> 32) * (y >> 32) + (middle >> 32) + ((middle & 0xFFFFFFFF) + (x & 0xFFFFFFFF) * (y >> 32) >> 32)
    return (high - y * (a < 0) - x * (b < 0)).view(a.dtype)


def _shift_left(x, count):
    return np.where(count < 8 * x.itemsize, x << count.astype(x.dtype), x.dtype.type(0))


def _shift_right(x, count):
    most = 8 * x.itemsize - 1
    shifted = x >> np.minimum(count, most).astype(x.dtype)
    return shifted if x.dtype.kind == "i" else np.where(count <= most, shifted, x.dtype.type(0))


def _extract(x, start, length):
    bits = 8 * x.itemsize
    end = np.minimum((start & 255) + (length & 255), bits)
    return _shift_right(_shift_left(x, bits - end), bits - end + (start & 255)) * (length & 255 > 0)


def _insert(field, x, start, length):
    mask = _shift_left(~_shift_left(~np.zeros_like(x), length & 255), start & 255)
    return x & ~mask | _shift_left(field, start & 255) & mask


def _permute(a, b, selector):
    both, result = b.astype("u8") << 32 | a, np.zeros(1, U32)
    for n in range(4):
        byte = (both >> (selector >> 4 * n & 7) * 8).astype(U32) & 255
        result = result | np.where(selector >> 4 * n & 8, (byte >> 7) * 255, byte) << 8 * n
    return result


def _leading_zeros(x):
    for n in range(6):
        x = x | x >> min(1 << n, 8 * x.itemsize - 1)
    return np.bitwise_count(~x).astype(U32)


def _extreme(name, keeps_nan):
    def extreme(a, b):
        found = getattr(np, f"{name}imum" if keeps_nan else f"f{name}")(a, b)
        return np.where(a == b, np.where(np.signbit(a) == (name == "min"), a, b), found)

    return extreme


def _comparison(name, dtype):
    if dtype.kind in "iu":
        return _ORDERS[name]
    if name in ("nan", "num"):
        return lambda a, b: (np.isnan(a) | np.isnan(b)) == (name == "nan")
    if name in _ORDERS:
        return (lambda a, b: (a < b) | (a > b)) if name == "ne" else _ORDERS[name]
    return lambda a, b: _ORDERS[name[:2]](a, b) | np.isnan(a) | np.isnan(b)


def _conversion(target, source, options):
    rounding = next((_ROUNDINGS[name] for name in options if name in _ROUNDINGS), None)
    assert rounding or options in ([], ["rn"]), options
    if rounding is None:
        return lambda x: x.astype(target)
    if target.kind not in "iu":
        return lambda x: rounding(x).astype(target)
    low, high = np.iinfo(target).min, np.iinfo(target).max

    def saturate(x):
        whole = np.nan_to_num(rounding(x.astype("f8")))
        result = np.where(whole >= float(high), target.type(high), np.maximum(whole, low).astype(target))
        # NaN gives 0 only if neither type has 64 bits, and otherwise the top bit alone.
        top = target.type(low or high // 2 + 1)
        return np.where(np.isnan(x), top, result) if 8 in (source.itemsize, target.itemsize) else result

    return saturate


def _on_integers(name, options, dtype):
    if name in ("mul", "mad"):
        wide = _doubled(dtype) if "wide" in options else dtype
        product = _high_product if "hi" in options else lambda a, b: a.astype(wide, copy=False) * b
        return (product, [dtype] * 2) if name == "mul" else (lambda a, b, c: product(a, b) + c, [dtype, dtype, wide])
    if name == "shf":
        count = (lambda n: n & 31) if "wrap" in options else (lambda n: np.minimum(n, 32))
        shift = (lambda x, n: x << n >> 32) if "l" in options else operator.rshift
        return lambda a, b, n: shift(b.astype("u8") << 32 | a, count(n)).astype(U32), [U32] * 3
    if "relu" in options:
        return lambda a, b: np.maximum({"min": np.minimum, "max": np.maximum}[name](a, b), 0), [dtype] * 2
    assert not options, (name, options)
    function, *counts = {
        "div": (lambda a, b: (a - np.fmod(a, b)) // b, 2, 0),
        "rem": (np.fmod, 2, 0),
        "min": (np.minimum, 2, 0),
        "max": (np.maximum, 2, 0),
        "shl": (_shift_left, 1, 1),
        "shr": (_shift_right, 1, 1),
        "bfe": (_extract, 1, 2),
        "bfi": (_insert, 2, 2),
        "prmt": (_permute, 3, 0),
        "clz": (_leading_zeros, 1, 0),
        "popc": (lambda x: np.bitwise_count(x).astype(U32), 1, 0),
    }[name]
    return function, [dtype] * counts[0] + [U32] * counts[1]


def _on_floats(name, options, dtype):
    # Without a rounding mode `ptxas` may fuse or approximate, and the simulation would no longer say what a GPU gives.
    assert options == ["rn"] or (name in ("min", "max", "copysign") and options in ([], ["NaN"])), (name, options)
    function, count = {
        "mul": (np.multiply, 2),
        "div": (np.divide, 2),
        "rcp": (lambda x: 1 / x, 1),
        "sqrt": (np.sqrt, 1),
        "fma": (lambda *xs: fma_p.reference(*xs).astype(dtype), 3),
        "copysign": (lambda a, b: np.copysign(b, a), 2),
        "min": (_extreme("min", bool(options)), 2),
        "max": (_extreme("max", bool(options)), 2),
    }[name]
    return function, [dtype] * count


def arithmetic(opcode):
    """The function that an instruction computes, and the types of its operands."""
    name, *options, kind = opcode.split(".")
    if name == "cvt" and options[-1].endswith("x2"):
        half = TYPES[options[-1][:-2]]
        return lambda a, b: a.astype(half).view("u2").astype(U32) << 16 | b.astype(half).view("u2"), [TYPES[kind]] * 2
    dtype = TYPES[kind]
    if name == "cvt":
        return _conversion(TYPES[options[-1]], dtype, options[:-1]), [dtype]
    if name == "setp":
        (order,) = options
        return _comparison(order, dtype), [dtype] * 2
    if name == "selp":
        return lambda a, b, test: np.where(test, a, b), [dtype, dtype, TYPES["pred"]]
    if name in ("add", "sub", "and", "or", "xor"):
        assert options == ["rn"] * (dtype.kind not in "biu"), opcode
        return getattr(operator, f"__{name}__"), [dtype] * 2
    if name in ("mov", "cvta", "not", "neg", "abs"):
        return {"not": np.invert, "neg": np.negative, "abs": np.abs}.get(name, lambda x: x), [dtype]
    return (_on_integers if dtype.kind in "iu" else _on_floats)(name, options, dtype)
