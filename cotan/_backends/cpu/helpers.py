"""Functions that many programs call. Each is made from its name, and compiled once for the whole process."""

from cotan._backends.cpu.ir import TYPES, Function, define, vector_of
from cotan._backends.cpu.target import Target


def _libm(function: str) -> tuple[Function, str]:
    """Replace each of some doubles by a function of it from the C library."""
    f = Function()
    with f.loop(0, "%count") as n:
        place = f.offset("%values", n.value, "double")
        f.store(f(f"call double @llvm.{function}.f64(double {f.load('double', 1, place)})"), "double", 1, place)
    return f, "ptr %values, i64 %count"


def _lanes(size: str, stride: str) -> tuple[Function, str]:
    """Copy some bytes for each bit that is set in a mask: a masked load or store, for a processor that has none."""
    f, kind = Function(), f"i{8 * int(size)}"
    count = f("call i64 @llvm.ctpop.i64(i64 %mask)")
    with f.when(f(f"icmp ne i64 {count}, 0")), f.loop(0, count, 1, [("i64", "%mask")]) as n:
        (left,) = n.carried
        offset = f.mul(f(f"call i64 @llvm.cttz.i64(i64 {left}, i1 true)"), int(stride))
        f.store(f.load(kind, 1, f.offset("%source", offset)), kind, 1, f.offset("%target", offset))
        n.carried = [f(f"and i64 {left}, {f.add(left, -1)}")]
    return f, "ptr %source, ptr %target, i64 %mask"


def _transpose(bits: str, size: str) -> tuple[Function, str]:
    """Store the transpose of a square tile, or its first rows and columns."""
    f, scalar, lanes = Function(), f"i{bits}", int(size)
    kind = vector_of(scalar, lanes)
    rows = [f.load(scalar, lanes, f.offset("%tile", n * lanes, scalar)) for n in range(lanes)]
    # Each stage swaps one bit of the row's number with the same bit of the column's.
    for bit in (1 << n for n in range(lanes.bit_length() - 1)):
        picks = [[shift + n + (lanes - bit if n & bit else 0) for n in range(lanes)] for shift in (0, bit)]
        rows = [f.shuffle(kind, rows[n & ~bit], rows[n | bit], picks[bool(n & bit)]) for n in range(lanes)]
    with f.when(f(f"icmp eq i64 {f.add('%rows', '%columns')}, {2 * lanes}")):
        for n, row in enumerate(rows):
            f.store(row, scalar, lanes, f.offset("%target", f.mul("%stride", n), scalar))
        f.do("ret void")
        f.start(f.name())
    for n, row in enumerate(rows):
        f.store(row, scalar, lanes, f.offset("%tile", n * lanes, scalar))
    mask = f.first_lanes("%columns", lanes)
    with f.loop(0, "%rows") as counter:
        row = f.load(scalar, lanes, f.offset("%tile", f.mul(counter.value, lanes), scalar))
        f.store(row, scalar, lanes, f.offset("%target", f(f"mul i64 %stride, {counter.value}"), scalar), mask)
    return f, "ptr %tile, ptr %target, i64 %stride, i64 %rows, i64 %columns"


def _pack(bits: str, size: str) -> tuple[Function, str]:
    """Copy a block of a matrix into panels of a fixed width, each of which is then read in order."""
    f, scalar, width = Function(), f"i{bits}", int(size)
    rest = f(f"urem i64 %columns, {width}")
    whole, mask = f(f"sub i64 %columns, {rest}"), f.first_lanes(rest, width)
    with f.loop(0, "%depth") as k:
        row = f.offset("%source", f(f"mul i64 {k.value}, %stride"), scalar)
        ahead = f.offset(row, f.mul("%stride", 8), scalar)

        def copy(column: str, lanes: str | None) -> None:
            f.prefetch(f.offset(ahead, column, scalar))
            target = f.offset("%panels", f.add(f(f"mul i64 {column}, %depth"), f.mul(k.value, width)), scalar)
            f.store(f.load(scalar, width, f.offset(row, column, scalar), lanes), scalar, width, target)

        with f.when(f(f"icmp ne i64 {whole}, 0")), f.loop(0, whole, width) as column:
            copy(column.value, None)
        with f.when(f(f"icmp ne i64 {rest}, 0")):
            copy(whole, mask)
    return f, "ptr %source, i64 %stride, i64 %depth, i64 %columns, ptr %panels"


def _multiply_add(f: Function, scalar: str, lanes: int, paired: bool, a: str, b: str, total: str) -> str:
    kind, is_integer = vector_of(scalar, lanes), scalar[0] == "i"
    if not paired and not is_integer:
        return f(f"call {kind} @llvm.fmuladd({kind} {a}, {kind} {b}, {kind} {total})")
    if not paired:
        return f(f"add {kind} {total}, {f(f'mul {kind} {a}, {b}')}")
    halves = vector_of("i16" if is_integer else "bfloat", 2 * lanes)
    pairs = ", ".join(f"{halves} {f.once(f'bitcast {kind} {x} to {halves}')}" for x in (a, b))
    if not is_integer:
        return f(f"call {kind} @llvm.x86.avx512bf16.dpbf16ps.512({kind} {total}, {pairs})")
    name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[lanes]
    return f(f"add {kind} {total}, {f(f'call {kind} @llvm.x86.{name}({pairs})')}")


def _product(dtype: str, terms: str, height: str, vectors: str, size: str, edge: str) -> tuple[Function, str]:
    """A row of register tiles: `out[i, j] (+)= sum over k of left[i][offsets[k]] * right[k * stride + j]`.

    The tiles are `%panel_stride` apart in `right`. Only the first `%rows` rows are stored. With an edge, the last
    vector has only `%lanes` lanes.
    """
    f, scalar, lanes, across = Function(), TYPES[dtype], int(size), int(vectors)
    kind, floating = vector_of(scalar, lanes), dtype[0] == "f"
    masks = [None] * (across - 1) + [f.first_lanes("%lanes", lanes) if edge == "edge" else None]
    starts = [f(f"load ptr, ptr {f.offset('%left', n, 'ptr')}") for n in range(int(height))]
    tile = f.alloca(kind, len(starts) * across, 64)
    with f.loop(0, "%panels") as panel:
        out = f.offset("%out", f.mul(panel.value, across), kind)
        for i in range(len(starts)):
            f.prefetch(f.offset(f.offset(out, f.mul("%out_stride", i), scalar), across * lanes - 1, scalar))
        first = f.offset("%right", f(f"mul i64 {panel.value}, %panel_stride"), scalar)
        with f.loop(0, "%depth", 1, [("ptr", first), *[(kind, "zeroinitializer")] * (len(starts) * across)]) as k:
            right, *totals = k.carried
            offset = f(f"load i64, ptr {f.offset('%offsets', k.value, 'i64')}")
            columns = [f.load(scalar, lanes, f.offset(right, n, kind), mask) for n, mask in enumerate(masks)]
            for i, start in enumerate(starts):
                factor = f.splat(f.load(scalar, 1, f.offset(start, offset, scalar)), scalar, lanes)
                for n, column in enumerate(columns, i * across):
                    totals[n] = _multiply_add(f, scalar, lanes, terms == "paired", factor, column, totals[n])
            k.carried = [f.offset(right, "%stride", scalar), *totals]

        # The tile is stored through memory, in a loop: that costs a few cycles, and halves the time to compile.
        for n, total in enumerate(totals):
            f.store(total, scalar, lanes, f.offset(tile, n, kind))
        with f.loop(0, "%rows") as row:
            source = f.offset(tile, f.mul(row.value, across), kind)
            target = f.offset(out, f(f"mul i64 {row.value}, %out_stride"), scalar)
            places = [f.offset(target, n, kind) for n in range(across)]
            computed = [(kind, f.load(scalar, lanes, f.offset(source, n, kind))) for n in range(across)]
            with f.when("%adds", computed) as sums:
                olds = [f.load(scalar, lanes, place, mask) for place, mask in zip(places, masks)]
                sums[:] = [f(f"{'fadd' if floating else 'add'} {kind} {old}, {new}") for old, new in zip(olds, sums)]
            for value, place, mask in zip(sums, places, masks):
                f.store(value, scalar, lanes, place, mask)
    parameters = "ptr %left, ptr %offsets, i64 %depth, ptr %right, i64 %stride, i64 %panels, i64 %panel_stride"
    return f, parameters + ", ptr %out, i64 %out_stride, i64 %rows, i64 %lanes, i1 %adds"


_MAKERS = {"libm": _libm, "lanes": _lanes, "transpose": _transpose, "pack": _pack, "product": _product}
SIGNATURES = {
    "libm": "ptr, i64",
    "lanes": "ptr, ptr, i64",
    "transpose": "ptr, ptr, i64, i64, i64",
    "pack": "ptr, i64, i64, i64, ptr",
    "product": "ptr, ptr, i64, ptr, i64, i64, i64, ptr, i64, i64, i64, i1",
}


def usual(target: Target) -> list[str]:
    """What nearly every large float32 product needs. It is built with the runtime, as a BLAS would be beforehand."""
    lanes, across = target.vector_bytes // 4, target.registers // 8
    return [f"product_f32_single_6_{across}_{lanes}_whole", f"pack_32_{across * lanes}"]


def helper_text(name: str) -> str:
    """The module that defines a helper."""
    family, *options = name.split("_")
    f, parameters = _MAKERS[family](*options)  # type: ignore[operator]
    return define(name, parameters, f.body())
