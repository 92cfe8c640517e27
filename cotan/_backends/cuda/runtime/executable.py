"""A device plan that is loaded on a GPU, and running it. The host follows its loops and branches."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from cotan._backends.cuda import plan
from cotan._backends.cuda.lowering import Lowering
from cotan._backends.cuda.runtime import libraries
from cotan._backends.cuda.runtime.card import Buffer, Card, Event, Owned
from cotan._backends.cuda.runtime.driver import check, cu
from cotan._backends.cuda.runtime.graphs import Kernel, Routine, Stretch
from cotan._core.devices import host
from cotan._core.errors import JaxRuntimeError

_UNROLLED = 2048  # steps up to which a loop of known length becomes part of the graph around it
_WORKSPACE = plan.Memory("workspace", 0, 0)  # the libraries' own, which follows the arena
Action = Callable[[], None]


class Call(NamedTuple):
    """The memory of one run, in the order inputs, constants, outputs, arena."""

    buffers: list[Buffer]
    outputs: list[Buffer]


def _memories(step: plan.Step) -> list[plan.Memory]:
    return [*plan.memories_of(step), *[_WORKSPACE] * isinstance(step, (plan.Matmul, plan.LibraryCall))]


def _run_all(actions: Sequence[Action]) -> None:
    for action in actions:
        action()


class Executable:
    """Called with a buffer for each input, it queues its work and gives a buffer for each output."""

    def __init__(self, card: Card, lowering: Lowering, collectives: Any = None) -> None:
        self.card, self._collectives = card, collectives
        self._lowering, self._callbacks, self._donated = lowering, lowering.callbacks, lowering.donated
        made = lowering.device_plan()
        self._outputs = list(zip([aval.nbytes for aval in lowering.jaxpr.out_avals], made.reused))
        memories = dict.fromkeys(memory for step in plan.all_steps(made.steps) for memory in _memories(step))
        self._slots = {memory: slot for slot, memory in enumerate(memories)}
        self._table = np.zeros(len(memories), np.uint64)  # the address of each, in the run that holds the card
        counts = len(lowering.jaxpr.invars), len(lowering.constants), len(self._outputs)
        first = dict(zip(("input", "constant", "output", "arena"), itertools.accumulate(counts, initial=0)))
        temporaries = made.arena + -made.arena % plan.ALIGNMENT

        def locate(memory: plan.Memory) -> tuple[int, int]:
            if memory.place in ("arena", "workspace"):
                return first["arena"], temporaries if memory is _WORKSPACE else memory.offset
            return first[memory.place] + memory.offset, 0

        located = np.array(list(map(locate, memories)), np.int64).reshape(-1, 2)
        self._bases, self._offsets = located[:, 0].copy(), located[:, 1].astype(np.uint64)
        self._workspace = 0
        with card:
            self._module = card.remembered(made.ptx, lambda: self._load(made.ptx)) if made.ptx else None
            self._constants = [card.upload(np.ascontiguousarray(value)) for value in lowering.constants]
            self._actions = self._block(made.steps)
        self._arena = temporaries + self._workspace

    def as_text(self) -> str:
        return self._lowering.text("kernels")

    def memory_analysis(self) -> tuple[int, int, int, int]:
        """The bytes of the inputs, the outputs, the outputs that reuse inputs, and the temporaries."""
        inputs = sum(aval.nbytes for aval in self._lowering.jaxpr.in_avals)
        aliased = sum(nbytes for nbytes, reused in self._outputs if reused is not None)
        return inputs, sum(nbytes for nbytes, _ in self._outputs), aliased, self._arena

    def _load(self, ptx: str) -> Owned:
        return Owned(self.card, check(cu.cuModuleLoadData(ptx.encode() + b"\0")), cu.cuModuleUnload)

    def _block(self, steps: Sequence[plan.Step]) -> list[Action]:
        return self._joined(list(self._parts(steps)))

    def _joined(self, parts: Sequence[Any]) -> list[Action]:
        actions: list[Action] = []
        for together, run in itertools.groupby(parts, lambda part: getattr(part, "capturable", False)):
            if together:
                actions.append(Stretch(self.card, list(run), self._table))
            else:
                actions += [x if callable(x) else functools.partial(x.queue, self.card.stream) for x in run]
        return actions

    def _parts(self, steps: Sequence[plan.Step]) -> Iterator[Kernel | Routine | Action]:
        for step in steps:
            slots = [self._slots[memory] for memory in _memories(step)]
            if isinstance(step, plan.Launch):
                assert self._module is not None
                function = check(cu.cuModuleGetFunction(self._module.handle, step.kernel.encode()))
                yield from [Kernel(function, step, self._table, slots)] if step.blocks else []
            elif isinstance(step, (plan.Matmul, plan.LibraryCall)):
                call = libraries.prepare(self.card, step, self._collectives)
                self._workspace = max(self._workspace, call.workspace)
                yield Routine(self.card, call, self._table, slots)
            elif isinstance(step, plan.Callback):
                yield functools.partial(self._call_back, step, slots)
            elif isinstance(step, plan.Branch):
                yield functools.partial(self._branch, slots[0], list(map(self._block, step.branches)))
            elif step.length is None:
                yield functools.partial(self._while, slots[0], self._block(step.body))
            elif len(body := list(self._parts(step.body))) * step.length <= _UNROLLED:
                yield from body * step.length
            else:
                yield functools.partial(self._repeat, step.length, self._joined(body))

    def _read(self, slot: int, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        return self.card.read(int(self._table[slot]), shape, dtype, self.card.stream)

    def _branch(self, slot: int, branches: Sequence[list[Action]]) -> None:
        _run_all(branches[int(self._read(slot, (), np.int64))])

    def _while(self, slot: int, body: list[Action]) -> None:
        while self._read(slot, (), np.uint8):
            _run_all(body)

    def _repeat(self, length: int, body: list[Action]) -> None:
        for _ in range(length):
            _run_all(body)

    def _call_back(self, step: plan.Callback, slots: list[int]) -> None:
        function, inputs, outputs = self._callbacks[step.number]
        args = [self._read(slot, aval.shape, aval.storage) for slot, aval in zip(slots, inputs)]
        table = self._table.copy()
        self.card.lock.release()  # the callback may use the GPU, and even this program
        try:
            with host:
                results = function(*args)
                results = [np.array(x, aval.storage, order="C") for x, aval in zip(results, outputs, strict=True)]
        finally:
            self.card.lock.acquire()
            self._table[:] = table
        for result, aval, slot in zip(results, outputs, slots[len(inputs) :]):
            if result.shape != aval.shape:
                raise JaxRuntimeError(f"A callback returned shape {result.shape} for a result of type {aval}.")
            self.card.write(int(table[slot]), result, self.card.stream)

    def allocate(self, inputs: list[Buffer]) -> Call:
        """The first half of a call, which is the one that can run out of memory."""
        card = self.card
        for position in self._donated:
            if inputs[position].owner is not None:  # it is another library's
                inputs[position] = card.copy(inputs[position], inputs[position].nbytes)
        outputs = [card.allocate(nbytes) if reused is None else inputs[reused] for nbytes, reused in self._outputs]
        buffers = [*inputs, *self._constants, *outputs]
        # Other programs may run while this one waits for a callback.
        buffers.append(card.allocate(self._arena) if self._callbacks else card.arena(self._arena))
        return Call(buffers, outputs)

    def run(self, call: Call) -> list[Buffer]:
        addresses = np.array([buffer.address for buffer in call.buffers], np.uint64)
        np.add(addresses[self._bases], self._offsets, self._table)
        _run_all(self._actions)
        ready = Event(self.card, self.card.stream)
        for buffer in call.outputs:
            buffer.ready = ready
        return call.outputs

    def __call__(self, inputs: list[Buffer]) -> list[Buffer]:
        with self.card:
            return self.run(self.allocate(inputs))
