"""Block programs as the kernels of one LLVM module."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from cotan._backends.cpu.ir import Function
from cotan._backends.cpu.operations import Value
from cotan._backends.cuda import plan
from cotan._backends.cuda.access import Integer, Integers, Memory
from cotan._backends.cuda.launching import BlockProgram, Choose, Place, Repeat, Stage
from cotan._backends.cuda.operations import Operations
from cotan._backends.cuda.stage_code import Threads, emit_stage
from cotan._backends.cuda.work import PROCESSORS, WARP
from cotan._compiler import index as ix
from cotan._compiler.kernel import index_in

_PACKED = 128  # programs of one thread each that share a block
_RESIDENT = 1024  # threads on one multiprocessor
_NARROW = 2**31 - 2**24  # positions below which 32 bits are enough, with room for a tile that runs over the end


def stages_in(items: Sequence[Any]) -> Iterator[Stage]:
    for item in items:
        if isinstance(item, Stage):
            yield item
        for block in [item.body] if isinstance(item, Repeat) else item.branches if isinstance(item, Choose) else ():
            yield from stages_in(block)


def _largest_position(program: BlockProgram) -> int:
    stages = list(stages_in(program.first + program.body + program.last))
    places = [place for stage in stages for place in stage.places if place is not None]
    sizes = [place.size * (program.blocks if place.space == "own" else 1) for place in places]
    kernels = [stage.schedule.kernel for stage in stages]
    sizes += [how.count(axes) for how, _ in stages for axes in (how.kept, how.summed)]
    sizes += [op.attr[1] for kernel in kernels for op in kernel.ops if op.name == "within"]
    sizes += [_reach(position) for kernel in kernels for op in kernel.ops if (position := index_in(op)) is not None]
    sizes += [_reach(write.position) for kernel in kernels for write in kernel.writes]
    return max([program.tiles, *sizes])


def _reach(position: ix.Index) -> int:
    """The largest size of an index, or of any that is divided inside it."""
    inner = [_reach(atom.source) for atom, _ in position.terms if atom.kind > ix.VALUE]
    return max(*map(abs, ix.bounds(position)), *inner)


class _Kernel:
    def __init__(self, program: BlockProgram, helpers: dict[str, str], any_size: bool) -> None:
        self.program, self.f = program, Function()
        self.integers = Integers(self.f, "i32" if _largest_position(program) < _NARROW else "i64", any_size)
        self.memory = Memory(self.integers)
        self.packed = _PACKED if program.threads == 1 and program.blocks > 1 else 1
        number = 0 if program.threads == 1 else self._register("tid")
        self.threads = Threads(self.memory, Operations(self.f, helpers), program.threads, number, program.tiles)

    def _register(self, name: str) -> Integer:
        value = self.f(f"call i32 @llvm.nvvm.read.ptx.sreg.{name}.x()")
        return self.integers.converted(value, "i32", self.integers.kind)

    def _read(self, place: Place) -> str:
        return self.memory.load(self.memory.address(place))[0].text

    def _count(self, counter: Place | None, value: Integer) -> None:
        if counter is not None:
            self.memory.store(self.memory.address(counter), [Value(str(value), "i64")])

    def _repeat(self, loop: Repeat) -> None:
        f, after = self.f, self.f.name()
        length = 2**63 - 1 if loop.length is None else loop.length
        if length < 2**31:
            length = self.integers.converted(self.integers.size(length), self.integers.kind, "i64")
        with f.loop(0, length) as counter:
            if loop.test is not None:
                going_on = f.name()
                f.do(f"br i1 {self._read(loop.test)}, label %{going_on}, label %{after}")
                f.start(going_on)
            self._count(loop.counter, counter.value)
            self._run(loop.body)
        f.do(f"br label %{after}")
        f.start(after)

    def _run(self, items: Sequence[Any]) -> None:
        for item in items:
            if isinstance(item, Stage):
                with self.f.scope():
                    emit_stage(self.threads, item)
            elif isinstance(item, Repeat):
                self._repeat(item)
            elif isinstance(item, Choose):
                index = self._read(item.choice)
                for number, branch in enumerate(item.branches):
                    with self.f.when(self.f(f"icmp eq i64 {index}, {number}")):
                        self._run(branch)
            else:
                self.threads.wait()

    @contextlib.contextmanager
    def _each_tile(self) -> Iterator[None]:
        program, integers, memory = self.program, self.integers, self.memory
        memory.tile = memory.block
        if program.blocks == program.tiles:
            yield
            return
        first, end = (integers.converted(x, integers.kind, "i64") for x in (memory.block, integers.size(program.tiles)))
        with self.f.loop(first, end, program.blocks) as counter:
            memory.tile = integers.converted(counter.value, "i64", integers.kind)
            yield

    def body(self) -> str:
        program, integers, memory = self.program, self.integers, self.memory
        if program.blocks > 1 or integers.any_size:
            memory.block = self._register("ctaid")
        with contextlib.ExitStack() as stack:
            if self.packed > 1:
                memory.block = integers.add(integers.mul(memory.block, self.packed), self._register("tid"))
                stack.enter_context(self.f.when(integers.below(memory.block, integers.size(program.blocks))))
            self._run(program.first)
            with self._each_tile():
                self._count(program.counter, integers.converted(memory.tile, integers.kind, "i64"))
                self._run(program.body)
            self._run(program.last)
        return self.f.body()


class Module:
    """Kernels, of which equal ones are made once."""

    def __init__(self, any_size: bool) -> None:
        self.any_size = any_size
        self._helpers: dict[str, str] = {}
        self._names: dict[str, str] = {}  # by text
        self._launches: dict[BlockProgram, plan.Launch] = {}

    def _add(self, program: BlockProgram) -> plan.Launch:
        kernel = _Kernel(program, self._helpers, self.any_size)
        body, threads = kernel.body(), program.threads * kernel.packed
        parameters = [f"ptr addrspace(1) %argument{n}" for n in range(program.arguments)]
        parameters += [f"i64 %size{n}" for n in range(len(kernel.integers.sizes))]
        shared = program.shared + (-program.shared % 8192 if self.any_size else 0)
        arrays = {"shared": shared, "exchange": kernel.threads.exchange}
        text = "".join(
            f"@{name} = internal addrspace(3) global [{size} x i8] undef, align 16\n"
            for name, size in arrays.items()
            if size
        )
        text += f"define ptx_kernel void @kernel({', '.join(parameters)}) "
        # Left to itself, `ptxas` spills registers to fit more blocks. Light kernels get 64 each, and others all.
        is_light = program.threads >= 4 * WARP and all(stage.schedule.is_light for stage in stages_in(program.body))
        is_light &= self.any_size or program.blocks > PROCESSORS
        text += f'nounwind "nvvm.maxntid"="{threads}" "nvvm.minctasm"="{_RESIDENT // threads if is_light else 1}" '
        text += f"{{\n{body}\n}}\n"
        name = self._names.setdefault(text, f"kernel{len(self._names)}")
        blocks = -(-program.blocks // kernel.packed)
        return plan.Launch(name, blocks, threads, sum(arrays.values()), (), tuple(kernel.integers.sizes))

    def launch(self, program: BlockProgram, buffers: tuple[plan.Memory, ...]) -> plan.Launch:
        if (launch := self._launches.get(program)) is None:
            launch = self._launches[program] = self._add(program)
        return launch._replace(buffers=buffers)

    def text(self) -> str:
        kernels = [
            text.replace("@kernel(", f"@{name}(")
            .replace("@shared", f"@{name}_shared")
            .replace("@exchange", f"@{name}_exchange")
            for text, name in self._names.items()
        ]
        return "".join([*self._helpers.values(), *kernels])
