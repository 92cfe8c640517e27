"""A device plan: plain data that says which kernels and library routines to run, in order, on one stream.

A runtime gives it a device pointer for each input, constant and output, and one arena. All are aligned to `ALIGNMENT`,
and arrays are laid out as NumPy would lay them out in row-major order.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

ALIGNMENT = 256


class Gpu(NamedTuple):
    """What code is made for. The results of a program depend on nothing else about the card."""

    capability: int = 90  # such as 80 for sm_80


class Memory(NamedTuple):
    """One array. `offset` is its number among the "input", "constant" or "output" ones, or its byte in the "arena"."""

    place: str
    offset: int
    nbytes: int


class Launch(NamedTuple):
    """A kernel on a grid of one dimension. It takes a pointer for each of `buffers`, and then each of `sizes` as int64.

    `shared` is the bytes of shared memory that the kernel declares itself: a launch asks for none.
    """

    kernel: str
    blocks: int
    threads: int
    shared: int
    buffers: tuple[Memory, ...]
    sizes: tuple[int, ...] = ()


class Matrices(NamedTuple):
    """Element [batch, row, column] is `start + batch * batch_stride + row * leading + column` elements into `memory`.

    If `transposed`, it is `column * leading + row` instead. `leading` is at least the length of the adjacent axis, and
    `batch_stride` may be 0.
    """

    memory: Memory
    dtype: str  # "int8", "int32", "bfloat16", "float16", "float32" or "float64"
    start: int
    batch_stride: int
    leading: int
    transposed: bool


class Matmul(NamedTuple):
    """`out[b] = left[b] @ right[b]`, or with `adds`, `out[b] += ...`, for `rows` by `terms` by `columns`.

    The operands have one dtype, and `out`, which is never transposed, has that or the dtype of the sums. With "int8",
    `right` is transposed and `left` is not, and all starts, strides and sizes are multiples of 4.
    """

    out: Matrices
    left: Matrices
    right: Matrices
    batches: int
    rows: int
    columns: int
    terms: int
    compute: str  # "int32", "tf32", "float32" or "float64"
    adds: bool = False


class Routine(NamedTuple):
    """A vendor's routine, by a name that the runtime knows. `options` holds only numbers, strings and tuples."""

    name: str
    options: tuple[Any, ...] = ()


class LibraryCall(NamedTuple):
    """A routine on its operands. It may write to those whose positions are in `written`."""

    routine: Routine
    buffers: tuple[Memory, ...]
    written: tuple[int, ...]


class Callback(NamedTuple):
    """Python's callback `number` on copies of the inputs. Its results are copied to the outputs."""

    number: int
    inputs: tuple[Memory, ...]
    outputs: tuple[Memory, ...]


class Loop(NamedTuple):
    """Runs `body` `length` times or, if that is None, while the byte in `test` is not 0.

    Every pass is the same steps with the same arguments, since the body keeps its own counter on the device.
    """

    body: tuple["Step", ...]
    length: int | None
    test: Memory | None


class Branch(NamedTuple):
    """Runs the branch whose number is the int64 in `index`, which is always in range."""

    index: Memory  # type: ignore[assignment]
    branches: tuple[tuple["Step", ...], ...]


Step = Launch | Matmul | LibraryCall | Callback | Loop | Branch


class DevicePlan(NamedTuple):
    """`reused` has, for each output, the donated input whose memory it takes, or None if it needs its own."""

    ptx: str  # one module with every kernel, or "" if there is none
    steps: tuple[Step, ...]
    arena: int
    reused: tuple[int | None, ...]


def all_steps(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for block in (step.body,) if isinstance(step, Loop) else step.branches if isinstance(step, Branch) else ():
            yield from all_steps(block)


def memories_of(step: Step) -> Sequence[Memory]:
    """What a step itself reads or writes, apart from any steps inside it."""
    if isinstance(step, Matmul):
        return step.out.memory, step.left.memory, step.right.memory
    if isinstance(step, Callback):
        return step.inputs + step.outputs
    if isinstance(step, Loop):
        return () if step.test is None else (step.test,)
    return (step.index,) if isinstance(step, Branch) else step.buffers
