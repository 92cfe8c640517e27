"""How much work the steps of a plan do: the arithmetic operations, and the bytes that they read and write."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cotan._compiler import elements, sizes, steps
from cotan._compiler.kernel import Kernel, cost_of
from cotan._compiler.steps import Buffer, Step


class _Variables(dict[str, int]):
    """The values of the user's symbolic variables, and so of those that the compiler derived."""

    def __missing__(self, name: str) -> int:
        operation, *operands = sizes.DERIVED[name]
        self[name] = (max if operation == "max" else min)(map(self.evaluate, operands))
        return self[name]

    def evaluate(self, size: Any) -> Any:
        if type(size) is not sizes.Size:
            return size
        from cotan._core.symbolic import evaluate

        return evaluate(size.dim, self)


class Work(NamedTuple):
    """If not `exact`, it counts one pass of a `while` loop, a branch's longest arm, and no library's arithmetic."""

    operations: Any = 0
    nbytes: Any = 0
    exact: bool = True

    def at(self, values: Mapping[str, int]) -> "Work":
        """The work for one value of each symbolic variable."""
        known = _Variables(values)
        return Work(known.evaluate(self.operations), known.evaluate(self.nbytes), self.exact)


def operations_per_point(kernel: Kernel) -> int:
    ops = [op for op in kernel.ops if op.name not in ("load", "index", "const")]
    count = sum(cost_of(op.name, op.attr) if op.name == "routine" else 1 + (op.name[:2] in ("fm", "fn")) for op in ops)
    return count + sum(bool(write.combine) for write in kernel.writes)


def _kernel_work(calls: Sequence[steps.Call]) -> Work:
    """An element counts once if it is read, and once if it is written, however often that happens."""
    touched: Counter[tuple[Buffer, bool]] = Counter()
    operations = 0
    for call in calls:
        points = math.prod(call.kernel.extents)
        operations += points * operations_per_point(call.kernel)
        accesses = [(op.attr[0], False) for op in call.kernel.ops if op.name == "load"]
        for slot, is_write in accesses + [(write.slot, True) for write in call.kernel.writes]:
            touched[call.buffers[slot], is_write] += points
    moved = [(x.dtype, sizes.smaller(count, x.size)) for (x, _), count in touched.items() if x.place != "tile"]
    return Work(operations, sum(count * elements.BYTES[dtype] for dtype, count in moved))


def _step_work(step: Step) -> Work:
    if isinstance(step, (steps.Call, steps.Tiles)):
        return _kernel_work(step.calls if isinstance(step, steps.Tiles) else [step])
    if isinstance(step, steps.Multiply):
        batches, rows, columns, terms = step.product.sizes
        counts = zip(step.buffers, (rows * columns, rows * terms, terms * columns))
        nbytes = sum(sizes.smaller(x.nbytes, batches * n * elements.BYTES[step.product.dtype]) for x, n in counts)
        return Work(2 * batches * rows * columns * terms * (1 + step.product.paired), nbytes)
    if isinstance(step, steps.Loop):
        each, passes = work_of(step.body), 1 if step.length is None else step.length
        return Work(each.operations * passes, each.nbytes * passes, each.exact and step.length is not None)
    if isinstance(step, steps.Branch):
        return max(map(work_of, step.branches))._replace(exact=False)
    if isinstance(step, steps.External):
        return Work(0, sum(x.nbytes for x in step.buffers), False)
    return Work()


def work_of(block: Sequence[Step]) -> Work:
    parts = list(map(_step_work, block))
    return Work(sum(x.operations for x in parts), sum(x.nbytes for x in parts), all(x.exact for x in parts))
