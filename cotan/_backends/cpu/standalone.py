"""A program as one object file that needs only the C library: its usual code, its constants, and a C entry point.

It exports `int NAME_run(int64_t sizes..., inputs..., outputs...)` and `void NAME_set_threads(int)`. The state that
calls share is the pool of threads and one spare arena, and a call that finds either taken does without it.
"""

import hashlib
import itertools
import math
import re
from collections.abc import Iterable, Sequence

from cotan._backends.cpu import helpers, linker
from cotan._backends.cpu.executable import Lowering
from cotan._backends.cpu.ir import Function, define
from cotan._backends.cpu.program_code import needs_arena
from cotan._backends.cpu.runtime import pool_text
from cotan._backends.cpu.target import MAX_THREADS
from cotan._compiler import sizes, steps
from cotan._compiler.origins import Origins

INVALID_ARGUMENT, OUT_OF_MEMORY = 4, 6
_MOST_CONSTANT_BYTES = 1 << 30  # code reaches its data with 32-bit offsets
_LINE = 64
_STATE = """
@threads = internal global i64 0
@pool_process = internal global i32 0
@spare_arena = internal global ptr null
declare i32 @getpid()
declare i32 @get_nprocs()
declare ptr @aligned_alloc(i64, i64)
declare void @free(ptr)
define i32 @cotan_poll(ptr %context) nounwind {
  ret i32 0
}
"""


def _return_if(f: Function, condition: str, status: int) -> None:
    with f.when(condition, rare=True):
        f.do(f"ret i32 {status}")
        f.start(f.name())


def _check_buffers(f: Function, pointers: list[str], lengths: list[str], inputs: int) -> None:
    """Return if a buffer is missing, or an output overlaps another buffer. Empty ones may be anywhere."""
    bounds = f.alloca("i64", 2 * len(pointers))
    for n, (pointer, length) in enumerate(zip(pointers, lengths)):
        start = f(f"select i1 {f(f'icmp eq i64 {length}, 0')}, i64 1, i64 {f(f'ptrtoint ptr {pointer} to i64')}")
        for place, value in enumerate([start, f.add(start, length)], 2 * n):
            f.store(value, "i64", 1, f.offset(bounds, place, "i64"))

    def extent(n: str) -> list[str]:
        return [f.load("i64", 1, f.offset(bounds, f.add(f.mul(n, 2), side), "i64")) for side in range(2)]

    with f.loop(0, len(pointers)) as this:
        start, end = extent(this.value)
        _return_if(f, f(f"icmp eq i64 {start}, 0"), INVALID_ARGUMENT)
        is_output = f(f"icmp sge i64 {this.value}, {max(inputs, 1)}")
        with f.when(is_output), f.loop(0, this.value) as earlier:
            other_start, other_end = extent(earlier.value)
            meet = f(f"and i1 {f(f'icmp ult i64 {start}, {other_end}')}, {f(f'icmp ult i64 {other_start}, {end}')}")
            _return_if(f, meet, INVALID_ARGUMENT)


def _check_bytes(f: Function, pointer: str, length: str, largest: int) -> None:
    """Return if an array has bits that its type does not, since the code trusts the type's range."""
    with f.when(f(f"icmp ne i64 {length}, 0")), f.loop(0, length) as n:
        _return_if(f, f(f"icmp ugt i8 {f.load('i8', 1, f.offset(pointer, n.value))}, {largest}"), INVALID_ARGUMENT)


def _thread_count(f: Function, default: int) -> str:
    """How many threads this call may use. The first call in each process, a forked one too, sets up the pool."""
    wanted = f("load atomic i64, ptr @threads monotonic, align 8")
    with f.when(f(f"icmp eq i64 {wanted}, 0"), [("i64", wanted)], rare=True) as count:
        count[0] = f.least(f(f"sext i32 {f('call i32 @get_nprocs()')} to i64"), default)
        f(f"cmpxchg ptr @threads, i64 0, i64 {count[0]} monotonic monotonic")
    process, seen = f("call i32 @getpid()"), f("load atomic i32, ptr @pool_process acquire, align 4")
    starting = f(f"sub i32 0, {process}")
    with f.when(f(f"and i1 {f(f'icmp ne i32 {seen}, {process}')}, {f(f'icmp ne i32 {seen}, {starting}')}"), rare=True):
        claim = f(f"cmpxchg ptr @pool_process, i32 {seen}, i32 {starting} acquire acquire")
        with f.when(f(f"extractvalue {{i32, i1}} {claim}, 1")):
            f.do("call void @cotan_reset()")
            f.do(f"store atomic i32 {process}, ptr @pool_process release, align 4")
    is_ready = f(f"icmp eq i32 {f('load atomic i32, ptr @pool_process acquire, align 4')}, {process}")
    return f(f"select i1 {is_ready}, i64 {count[0]}, i64 1")


def _take_arena(f: Function, nbytes: str) -> str:
    """A block that starts with a cache line that holds its size. Reusing one saves touching fresh pages."""
    needed = f(f"and i64 {f.add(nbytes, 2 * _LINE - 1)}, {-_LINE}")
    spare = f("atomicrmw xchg ptr @spare_arena, ptr null acquire")
    with f.when(f(f"icmp ne ptr {spare}, null"), [("i64", "0")]) as held:
        held[0] = f.load("i64", 1, spare)
    with f.when(f(f"icmp ult i64 {held[0]}, {needed}"), [("ptr", spare)]) as block:
        f.do(f"call void @free(ptr {spare})")
        block[0] = f(f"call ptr @aligned_alloc(i64 {_LINE}, i64 {needed})")
        _return_if(f, f(f"icmp eq ptr {block[0]}, null"), OUT_OF_MEMORY)
        f.store(needed, "i64", 1, block[0])
    return block[0]


def _constant_offsets(lowering: Lowering) -> list[int]:
    """Where each constant starts, and then where the last one ends."""
    return list(itertools.accumulate((x.nbytes + -x.nbytes % _LINE for x in lowering.constants), initial=0))


def _run_function(lowering: Lowering, name: str, largest_bytes: Sequence[int]) -> str:
    plan, avals, inputs = (
        lowering.plan,
        [*lowering.jaxpr.in_avals, *lowering.jaxpr.out_avals],
        len(lowering.jaxpr.invars),
    )
    f, arrays = Function(plan.variables), [f"%array{n}" for n in range(len(avals))]
    constants = [f.offset("@constants", start) for start in _constant_offsets(lowering)[:-1]]
    arena, scratch = plan.arena, plan.thread_scratch
    if plan.variables:
        f.allocas.append(f"%sizes = alloca [{len(plan.variables)} x i64]")
        for n in range(len(plan.variables)):
            f.allocas.append(f"store i64 %size{n}, ptr {f.at_start(f'getelementptr i64, ptr %sizes, i64 {n}')}")
        measured = f.alloca("i64", 2)
        _return_if(f, f(f"icmp ne i32 {f(f'call i32 @measure(ptr %sizes, ptr {measured})')}, 0"), INVALID_ARGUMENT)
        constants.append("%sizes")
    if avals:
        lengths = [f.integer(math.prod(sizes.of(aval.shape)) * aval.storage.itemsize) for aval in avals]
        _check_buffers(f, arrays, lengths, inputs)
        for array, length, largest in zip(arrays, lengths, largest_bytes):
            if largest < 255:
                _check_bytes(f, array, length, largest)
    is_parallel = any(step.parallel for step in steps.all_steps(plan.steps))
    context, threads = f.alloca("i64"), _thread_count(f, lowering.threads) if is_parallel else "1"
    f.store(threads, "i64", 1, context)
    pointers = [*arrays[:inputs], *constants, *arrays[inputs:]]
    if needs_arena(plan):
        block = _take_arena(f, f.add(arena, f.mul(threads, scratch)))
        pointers.append(f.offset(block, _LINE))
    buffers = f.alloca("ptr", len(pointers))
    for n, pointer in enumerate(pointers):
        f.do(f"store ptr {pointer}, ptr {f.offset(buffers, n, 'ptr')}")
    status = f(f"call i32 @entry(ptr {context}, ptr {buffers})")
    if needs_arena(plan):
        f.do(f"call void @free(ptr {f(f'atomicrmw xchg ptr @spare_arena, ptr {block} acq_rel')})")
    parameters = [*(f"i64 %size{n}" for n in range(len(plan.variables))), *(f"ptr {array}" for array in arrays)]
    return define(f"{name}_run", ", ".join(parameters), f.body(f"ret i32 {status}"), len(avals) < 32, "i32")


def _set_threads_function(name: str) -> str:
    f = Function()
    count = f.least(f(f"zext i32 {f('call i32 @llvm.smax.i32(i32 %count, i32 0)')} to i64"), MAX_THREADS)
    f.do(f"store atomic i64 {count}, ptr @threads monotonic, align 8")
    return define(f"{name}_set_threads", "i32 %count", f.body())


def _joined(modules: Iterable[str]) -> str:
    """Several modules as one, whose functions are all its own, so that two libraries can be in one program."""
    text = re.sub(r"^(define|@pool =) (?!internal )", r"\1 internal ", "\n".join(modules), flags=re.MULTILINE)
    defined = set(re.findall(r"^define [^@]*@(\w+)", text, re.MULTILINE))
    return re.sub(r"^declare [^@]*@(\w+).*", lambda x: "" if x[1] in defined else x[0], text, flags=re.MULTILINE)


def _refuse_outside_calls(lowering: Lowering) -> None:
    needs = []
    for step in steps.all_steps(lowering.plan.steps):
        if isinstance(step, steps.External):
            description = Origins(lowering.plan).describe([step])
            what = "a Python callback" if isinstance(step.target, int) else f"LAPACK or BLAS ({step.target[1]})"
            needs.append(f"{what}, for {description.name}" + "".join(f" at {line}" for line in description.lines[:1]))
            if len(needs) == 8:
                break
    if needs:
        raise ValueError(
            "A built program may need only the C library, but this one needs:\n"
            + "".join(f"  {need}\n" for need in dict.fromkeys(needs))
            + "Take those operations out, and pass their results in as parameters."
        )


def object_file(lowering: Lowering, name: str, largest_bytes: Sequence[int]) -> bytearray:
    """The object file of a program. `name` must be a C identifier, and each input has a limit on its bytes."""
    _refuse_outside_calls(lowering)
    if (total := sum(x.nbytes for x in lowering.constants)) > _MOST_CONSTANT_BYTES:
        raise ValueError(f"The constants take {total} bytes, and the limit is 1 GiB. Pass the weights as parameters.")
    module, target = lowering.module, lowering.target
    parts = [_joined([_STATE, pool_text(target), module.text(), *map(helpers.helper_text, module.helpers)])]
    parts += [_run_function(lowering, name, largest_bytes), _set_threads_function(name)]
    # As text, the constants would take twenty times their size to compile. They are copied in over a marker instead.
    marker, starts = hashlib.sha256("".join(parts).encode()).digest(), _constant_offsets(lowering)
    head, rest, escaped = f"[{len(marker)} x i8]", f"[{starts[-1]} x i8]", "".join(f"\\{byte:02x}" for byte in marker)
    parts.append(
        f"@constants = internal externally_initialized constant {{{head}, {rest}}} "
        f'{{{head} c"{escaped}", {rest} zeroinitializer}}, align {_LINE}\n'
    )
    code = bytearray(linker.compile_texts(["".join(parts)], target)[0])
    first = code.index(marker)
    for start, constant in zip(starts, lowering.constants):
        code[first + start : first + start + constant.nbytes] = constant.tobytes()
    return code
