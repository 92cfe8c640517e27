"""The kernel of a merge sort. It is written out, since fusion would store every step of its search."""

from collections.abc import Sequence
from typing import NamedTuple

from cotan._backends.cuda.rewriting import Rewriter, joined
from cotan._backends.cuda.work import Work, slots_of
from cotan._compiler import elements
from cotan._compiler import index as ix
from cotan._compiler.kernel import Write
from cotan._compiler.steps import Buffer


class MergePass(NamedTuple):
    """Merges each two sorted runs in rows of `length`. It takes unsigned keys and a payload, and then their results.

    Each element searches the run that its own is paired with, to count the elements there that come before it.
    """

    length: int
    run: int  # a power of two

    def work(self, buffers: Sequence[Buffer]) -> Work:
        count, dtype = len(buffers) // 2, "i32" if self.length < 2**30 else "i64"
        new = Rewriter((buffers[0].size // self.length, self.length))
        row, column = new.axes

        def apply(name: str, x: int, number: int) -> int:
            constant = new.op("const", dtype, (), elements.to_bits(number, dtype))
            return new.op(name, "bool" if name == "ne" else dtype, (x, constant))

        def at(position: int) -> ix.Index:
            clamped = new.op("clamp", "i64", (position,), self.length - 1)
            return joined(row, ix.single(ix.Atom(ix.VALUE, clamped, 0, 0, self.length - 1)), self.length)

        def load(slot: int, position: ix.Index) -> int:
            return new.op("load", buffers[slot].dtype, (), (slot, position))

        def test(name: str, *args: int) -> int:
            return new.op(name, "bool", args)

        own = [load(slot, joined(row, column, self.length)) for slot in range(count)]
        position = new.op("index", dtype, (), column)
        is_later = apply("ne", apply("and", position, self.run), 0)
        passed = other = apply("and", apply("xor", position, self.run), -self.run)
        end = new.op(
            "min", dtype, (apply("add", other, self.run), new.op("index", dtype, (), ix.constant(self.length)))
        )
        for step in [self.run >> n for n in range(1, self.run.bit_length())] + [1]:
            last = apply("add", passed, step - 1)
            before = is_later  # so that of equal elements, those of the earlier run stay first
            for slot in reversed(range(count - 1)):
                key = load(slot, at(last))
                before = test("or", test("lt", key, own[slot]), test("and", test("eq", key, own[slot]), before))
            taken = test("and", before, test("lt", last, end))
            passed = new.op("select", dtype, (taken, apply("add", passed, step), passed))
        target = at(new.op("add", dtype, (apply("and", position, ~self.run), new.op("sub", dtype, (passed, other)))))
        new.writes += [Write(count + slot, target, value) for slot, value in enumerate(own)]
        return Work(new.finish(slots_of(buffers)), buffers)
