"""A whole plan as one module, whose function is `i32 entry(context, buffers)`.

`buffers` has a pointer to each input, each constant and each output, and then one to the arena. The result is 0, or
else what a callback or a poll returned to stop the program. See `runtime.py` for the functions that take `context`.

If sizes are symbolic, the last constant holds the variables' values, and the module also has `measure`: see
`size_code.py`.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

from cotan._backends.cpu import helpers, size_code
from cotan._backends.cpu.ir import COLD, MEMORY_TYPES, VARIABLES, Function, define
from cotan._backends.cpu.kernel_code import emit_kernel
from cotan._backends.cpu.operations import Operations, Value
from cotan._backends.cpu.product_code import emit_product, share
from cotan._backends.cpu.target import Target
from cotan._compiler import sizes, steps
from cotan._compiler.kernel import Routine
from cotan._compiler.memory import buffers_of
from cotan._compiler.steps import Buffer, Plan, Step

STACK_ARENA = 32 << 10  # bytes up to which the arena is on the stack
_PART = 6000  # characters of IR that are worth a thread
_POLL_CYCLES = 1e6
_POLLED_STEPS = 256  # after so many steps, the end of a loop of unknown length polls too
_TASK = "ptr %arguments, i64 %task, ptr %scratch"
_RUNTIME = """declare void @cotan_parallel(ptr, ptr, ptr, i64, ptr, i64)
declare i32 @cotan_poll(ptr)
declare void @cotan_mark(ptr, i64)
declare i32 @cotan_callback(ptr, i64, ptr)
"""


class Module(NamedTuple):
    declarations: str
    functions: dict[str, tuple[str, str]]  # by name: a declaration and, unless it is loaded already, a definition
    helpers: list[str]
    foreign: list[tuple[str, str]]  # the C function that `@foreign<n>` stands for

    def text(self, names: Container[str] | None = None) -> str:
        """A module that defines these functions, or all of them."""
        defined = {
            name: texts[1] for name, texts in self.functions.items() if texts[1] and (names is None or name in names)
        }
        body = "".join(defined.values())
        called = [name for name in dict.fromkeys(re.findall(r"@(\w+)", body)) if name not in defined]
        return "".join([self.declarations, *(self.functions[x][0] for x in called if x in self.functions), body])

    def texts(self, most: int) -> list[str]:
        """The functions shared out among modules, which can be compiled at the same time."""
        weights = {name: len(texts[1]) + _PART // 4 for name, texts in self.functions.items() if texts[1]}
        cold = {name for name, texts in self.functions.items() if "optnone" in texts[1].partition("\n")[0]}
        if sum(weights[name] for name in cold) < 2 * _PART:
            cold = set()
        hot = sorted(weights.keys() - cold, key=lambda name: (-weights[name], name))
        parts: list[set[str]] = [set() for _ in range(min(most, len(hot), 1 + sum(weights.values()) // _PART))]
        sizes = [0] * len(parts)
        for name in hot:
            lightest = sizes.index(min(sizes))
            parts[lightest].add(name)
            sizes[lightest] += weights[name]
        return [*map(self.text, parts), *[f"{COLD}\n{self.text(cold)}"] * bool(cold)]


class ModuleWriter:
    def __init__(self, plan: Plan, target: Target) -> None:
        self.plan, self.target, self.variables = plan, target, plan.variables
        self.functions: dict[
            tuple[str, str, bool, str], str
        ] = {}  # names by parameters and body, so that equal ones are one
        self.named: dict[Any, str] = {}  # the function of each routine, and of each kernel with its schedule
        self.helpers: dict[str, None] = {}
        self.routine_uses: Counter[Routine] = Counter()
        self.foreign: dict[tuple[Any, int], str] = {}

    def helper(self, name: str) -> str:
        self.helpers[name] = None
        return name

    def operations(self, f: Function) -> Operations:
        return Operations(f, self.helper, self.target, self.routine, self.routine_uses)

    def routine(self, routine: Routine, like: Sequence[Value]) -> str:
        args = tuple(x._replace(text=f"%x{n}") for n, x in enumerate(like))
        if (routine, args) not in self.named:
            f = Function()
            operations = Operations(f, self.helper, self.target, self.routine)
            result, lanes = operations.apply("routine", "", args, routine), max(x.lanes for x in args)
            result = Value(operations.spread(result, lanes), result.dtype, lanes)
            parameters = ", ".join(f"{x.type} {x.text}" for x in args)
            self.named[routine, args] = self.function("routine", parameters, f, result)
        return self.named[routine, args]

    def function(self, kind: str, parameters: str, f: Function, result: Value | None = None) -> str:
        returned = "void" if result is None else result.type
        body = f.body(f"ret {returned} {result.text if result else ''}")
        return self.functions.setdefault((parameters, body, f.is_hot, returned), f"{kind}{len(self.functions)}")

    def call_kernel(self, f: Function, call: steps.Call, pointers: Sequence[str], *rows: str) -> None:
        name, shared = self.named.get((call.kernel, call.schedule)), ["%sizes"] * bool(self.variables)
        if name is None:
            body, slots = Function(self.variables), [f"%slot{n}" for n in range(len(pointers))]
            emit_kernel(self.operations(body), call.kernel, call.schedule, slots)
            parameters = [f"ptr {slot}" for slot in slots + shared] + ["i64 %begin", "i64 %end"] * bool(rows)
            name = self.named[call.kernel, call.schedule] = self.function("kernel", ", ".join(parameters), body)
        arguments = [f"ptr {x}" for x in (*pointers, *shared)] + [f"i64 {row}" for row in rows]
        f.do(f"call void @{name}({', '.join(arguments)})")

    def task(self, step: Step, write: Callable[[], Function]) -> str:
        return self.function("task", _TASK, write())

    def tiles_task(self, f: Function, step: steps.Tiles, pointers: dict[Buffer, str]) -> None:
        f.is_hot = False
        for buffer, partials in step.partials.items():
            own = f.offset(pointers[partials], f.mul(f.add("%task", -1), buffer.nbytes))
            pointers[buffer] = f(f"select i1 {f.once('icmp eq i64 %task, 0')}, ptr {pointers[buffer]}, ptr {own}")
        with f.loop(*share(f, sizes.parts(step.units, step.tile), step.tasks)) as tile:
            start = f.mul(tile.value, step.tile)
            end = f.least(f.add(start, step.tile), step.units)
            for call in step.calls:
                # A buffer that holds one tile is passed as if all the rows before that were there too.
                local = {
                    x: f.add(x.offset, f.mul(start, -(x.nbytes // step.units)))
                    for x in call.buffers
                    if x.place == "tile"
                }
                args = [f.offset("%scratch", local[x]) if x in local else pointers[x] for x in call.buffers]
                rows = call.schedule.rows(call.kernel) // step.units
                self.call_kernel(f, call, args, f.mul(start, rows), f.mul(end, rows))

    def finish(self, entry: str) -> Module:
        declared = [f"declare void @{name}({helpers.SIGNATURES[name.split('_')[0]]})\n" for name in self.helpers]
        declared += [
            f"declare void @{name}({', '.join(['ptr'] * count)})\n" for (_, count), name in self.foreign.items()
        ]
        # These are not `hidden`: modules can be loaded over 2 GB apart, which a direct reference would not reach.
        functions = {
            name: (f"declare {parts[3]} @{name}({parts[0]})\n", define(name, *parts))
            for parts, name in self.functions.items()
        }
        functions["entry"] = "", entry
        foreign = [function for function, _ in self.foreign]
        return Module("".join([_RUNTIME, *declared]), functions, list(self.helpers), foreign)


class _Driver:
    """Writes the steps of a block into the entry function, or into the task function of a parallel loop."""

    def __init__(
        self, module: ModuleWriter, f: Function, pointers: dict[Buffer, Any], arena: str, is_entry: bool
    ) -> None:
        self.module, self.f, self.pointers, self.arena, self.is_entry = module, f, pointers, arena, is_entry
        self.operations = module.operations(f)
        self.swapped: dict[Buffer, str] = {}  # variables that hold where a buffer is in this step of a loop
        self.first_slots: dict[str, int] = {}
        self.arguments = f.name()
        self.most_arguments, self.has_variables = 1, False

    def pointer(self, buffer: Buffer) -> Any:
        f, place = self.f, buffer.place
        if buffer in self.pointers:
            return self.pointers[buffer]
        if buffer in self.swapped:
            return f(f"load ptr, ptr {self.swapped[buffer]}")
        if place in ("registers", "stack"):
            self.pointers[buffer] = {} if place == "registers" else f.alloca(MEMORY_TYPES[buffer.dtype], buffer.size)
            self.has_variables |= place == "stack"
            return self.pointers[buffer]
        if place in ("arena", "thread"):
            return f(f"getelementptr i8, ptr {self.arena}, i64 {f.integer(buffer.offset)}")
        return f(
            f"load ptr, ptr {f(f'getelementptr ptr, ptr %buffers, i64 {self.first_slots[place] + buffer.offset}')}"
        )

    def scalar(self, buffer: Buffer) -> str:
        pointer = self.pointer(buffer)
        if isinstance(pointer, dict):
            return pointer[0].text
        value = self.f.load(MEMORY_TYPES[buffer.dtype], 1, pointer)
        return self.f(f"icmp ne i8 {value}, 0") if buffer.dtype == "bool" else value

    def _pointer_list(self, buffers: Sequence[Buffer], *more: str) -> str:
        pointers = [*map(self.pointer, buffers), *["%sizes"] * bool(self.module.variables), *more]
        self.most_arguments = max(self.most_arguments, len(pointers))
        for n, pointer in enumerate(pointers):
            self.f.do(f"store ptr {pointer}, ptr {self.f(f'getelementptr ptr, ptr %{self.arguments}, i64 {n}')}")
        return "%" + self.arguments

    def _run_tasks(self, step: Step, tasks: int, buffers: Sequence[Buffer], emit: Callable[..., None]) -> None:
        """Make a task function with `emit(function, pointers)`, and run it for each task."""

        def write() -> Function:
            body = Function(self.module.variables)
            _find_sizes(body, "%arguments", len(buffers))
            emit(body, {x: body(f"load ptr, ptr {body.offset('%arguments', n, 'ptr')}") for n, x in enumerate(buffers)})
            return body

        f, plan = self.f, self.module.plan
        name = self.module.task(step, write)
        arguments = self._pointer_list(buffers, *["%context"] * isinstance(step, steps.Loop))
        scratch = f.offset(self.arena, plan.arena if step.parallel else step.scratch_offset)
        if tasks == 1:
            f.do(f"call void @{name}(ptr {arguments}, i64 0, ptr {scratch})")
            return
        context = "%context" if step.parallel else "null"
        f.do(
            f"call void @cotan_parallel(ptr {context}, ptr @{name}, ptr {arguments}, i64 {f.integer(tasks)}, "
            f"ptr {scratch}, i64 {f.integer(plan.thread_scratch)})"
        )

    def _stop_on(self, status: str) -> None:
        with self.f.when(self.f(f"icmp ne i32 {status}, 0"), rare=True):
            self.f.do(f"ret i32 {status}" if self.is_entry else "ret void")
            self.f.start(self.f.name())

    def _poll(self) -> None:
        self._stop_on(self.f("call i32 @cotan_poll(ptr %context)"))

    def block(self, block: Sequence[Step]) -> None:
        for step in block:
            getattr(self, "_" + type(step).__name__.lower())(step)
            self.f.keep_block_short()

    def _barrier(self, step: steps.Barrier) -> None:
        pass

    def _mark(self, step: steps.Mark) -> None:
        self.f.do(f"call void @cotan_mark(ptr %context, i64 {step.number})")

    def _call(self, step: steps.Call) -> None:
        pointers = [self.pointer(buffer) for buffer in step.buffers]
        if not step.is_inline:
            self.module.call_kernel(self.f, step, pointers)
            return
        outer, self.f.cache = self.f.cache, {}
        emit_kernel(self.operations, step.kernel, step.schedule, pointers)
        self.f.cache = outer

    def _tiles(self, step: steps.Tiles) -> None:
        buffers = [buffer for buffer in buffers_of(step) if buffer.place != "tile"]
        self._run_tasks(step, step.tasks, buffers, lambda f, pointers: self.module.tiles_task(f, step, pointers))

    def _multiply(self, step: steps.Multiply) -> None:
        def emit(f: Function, pointers: dict[Buffer, str]) -> None:
            operands = [pointers[buffer] for buffer in step.buffers]
            emit_product(f, step.product, tiles, operands, self.module.target.vector_bytes, self.module.helper)

        tiles = step.tiles if step.parallel else step.tiles._replace(tasks=1)
        self._run_tasks(step, tiles.tasks, step.buffers, emit)

    def _external(self, step: steps.External) -> None:
        f, foreign = self.f, self.module.foreign
        if isinstance(step.target, int):
            self._stop_on(
                f(f"call i32 @cotan_callback(ptr %context, i64 {step.target}, ptr {self._pointer_list(step.buffers)})")
            )
        else:
            name = foreign.setdefault((step.target, len(step.buffers)), f"foreign{len(foreign)}")
            f.do(f"call void @{name}({', '.join([f'ptr {self.pointer(buffer)}' for buffer in step.buffers])})")

    def _branch(self, step: steps.Branch) -> None:
        f = self.f
        labels, after = [f.name() for _ in step.branches], f.name()
        cases = " ".join(f"i64 {n}, label %{label}" for n, label in enumerate(labels[:-1]))
        f.do(f"switch i64 {self.scalar(step.index)}, label %{labels[-1]} [{cases}]")
        for label, branch in zip(labels, step.branches):
            f.start(label)
            with f.scope():
                self.block(branch)
            f.do(f"br label %{after}")
        f.start(after)

    def _loop(self, step: steps.Loop) -> None:
        outer = [buffer for buffer in buffers_of(step) if buffer in step.reads or buffer in step.writes]
        if step.parallel:

            def emit(f: Function, pointers: dict[Buffer, str]) -> None:
                f.do(f"%context = load ptr, ptr {f.offset('%arguments', len(outer) + bool(f.variables), 'ptr')}")
                driver = _Driver(self.module, f, pointers, "%scratch", False)
                driver._repeat(step, *share(f, step.length or 0, step.tasks))
                driver.finish()

            self._run_tasks(step, step.tasks, outer, emit)
            self._poll()
            return
        # Fetched here, the caller's pointers stay in registers throughout a tight loop.
        fetched = [
            x for x in outer if x.place in self.first_slots and x not in self.pointers and step.step_cycles < 200
        ]
        self.pointers.update({buffer: self.pointer(buffer) for buffer in fetched})
        with self._swapping(step):
            if step.test is None:
                self._repeat(step, 0, step.length or 0)
            else:
                with self.f.when(self.scalar(step.test)):
                    self._repeat(step, 0, 2**62)
        for buffer in fetched:
            del self.pointers[buffer]

    @contextlib.contextmanager
    def _swapping(self, step: steps.Loop) -> Iterator[None]:
        f, outer = self.f, (self.pointers, self.swapped)
        homes = {buffer: self.pointer(buffer) for swap in step.swaps for buffer in swap.buffers}
        if homes:
            self.pointers = {buffer: pointer for buffer, pointer in self.pointers.items() if buffer not in homes}
            self.swapped = self.swapped | {buffer: f.alloca("ptr") for buffer in homes}
        for buffer, pointer in homes.items():
            f.do(f"store ptr {pointer}, ptr {self.swapped[buffer]}")
        yield
        for swap in step.swaps:
            latest, home = self.pointer(swap.buffers[1]), homes[swap.buffers[1]]
            with f.when(f(f"icmp ne ptr {latest}, {home}")):
                self.module.call_kernel(f, swap, [latest, home])
        outer[0].update({buffer: pointer for buffer, pointer in self.pointers.items() if buffer not in homes})
        self.pointers, self.swapped = outer

    @contextlib.contextmanager
    def _polled_loop(self, step: steps.Loop, start: str | int, end: str | int) -> Iterator[Any]:
        """A long loop runs in stretches with a poll between them. One inside would cost the loop its registers."""
        f, period = self.f, 1 << int(_POLL_CYCLES / 2 / step.step_cycles).bit_length()
        if step.length is not None and sizes.at_most(step.length, period - 1):
            with f.loop(start, end) as counter:
                yield counter
            return
        with f.loop(start, end, period) as stretch:
            with f.loop(stretch.value, f.least(f.add(stretch.value, period), end)) as counter:
                yield counter
            self._poll()

    def _repeat(self, step: steps.Loop, start: str | int, end: str | int) -> None:
        f, after = self.f, self.f.name()
        with self._polled_loop(step, start, end) as counter:
            if isinstance(place := self.pointer(step.counter), dict):
                place[0] = Value(counter.value, "i64")
            else:
                f.store(counter.value, "i64", 1, place)
            self.block(step.body)
            for swap in step.swaps:
                for buffer, pointer in zip(swap.buffers[::-1], list(map(self.pointer, swap.buffers))):
                    f.do(f"store ptr {pointer}, ptr {self.swapped[buffer]}")
            if step.test is not None:
                going_on = f.name()
                f.do(f"br i1 {self.scalar(step.test)}, label %{going_on}, label %{after}")
                f.start(going_on)
        f.do(f"br label %{after}")
        f.start(after)
        if type(step.length) is not int and step.counter.block.parent.repeats:
            with f.when(f(f"icmp sge i64 {counter.value}, {_POLLED_STEPS}"), rare=True):
                self._poll()

    def finish(self) -> None:
        self.f.allocas.append(f"%{self.arguments} = alloca [{self.most_arguments} x ptr], align 8")
        if self.has_variables and self.f.is_hot:
            self.f.do(VARIABLES)


def _find_sizes(f: Function, pointers: str, number: int) -> None:
    if f.variables:
        f.allocas.append(f"%sizes = load ptr, ptr {f.at_start(f'getelementptr ptr, ptr {pointers}, i64 {number}')}")


def needs_arena(plan: Plan) -> bool:
    """Whether the caller has to provide the arena."""
    return not sizes.at_most(plan.arena, STACK_ARENA) or not sizes.are_known(plan.arena) or plan.thread_scratch != 0


def emit_program(plan: Plan, inputs: int, constants: int, target: Target, writer: type = ModuleWriter) -> Module:
    module, f = writer(plan, target), Function(plan.variables)
    _find_sizes(f, "%buffers", inputs + constants)
    constants += bool(plan.variables)
    last = inputs + constants + len(plan.outputs)
    arena = (
        f(f"load ptr, ptr {f.offset('%buffers', last, 'ptr')}") if needs_arena(plan) else f.alloca("i8", plan.arena, 64)
    )
    driver = _Driver(module, f, {}, arena, True)
    driver.first_slots = {"input": 0, "constant": inputs, "output": inputs + constants}
    f.is_hot = any(isinstance(step, steps.Loop) and not step.parallel for step in steps.all_steps(plan.steps))
    driver.block(plan.steps)
    driver.finish()
    entry = define("entry", "ptr %context, ptr %buffers", f.body("ret i32 0"), f.is_hot, "i32")
    if plan.variables:
        entry += size_code.measure(
            plan.variables, plan.conditions, [plan.arena * needs_arena(plan), plan.thread_scratch]
        )
    return module.finish(entry)
