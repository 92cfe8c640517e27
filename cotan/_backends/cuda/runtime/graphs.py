"""Kernel launches and library calls, queued one by one at first and then replayed as one CUDA graph.

A step reads its addresses from some slots of its program's table. A graph has them baked in, so before a replay the
nodes whose slots have changed are patched.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cotan._backends.cuda.plan import Launch
from cotan._backends.cuda.runtime.card import Card, Owned
from cotan._backends.cuda.runtime.driver import DriverError, check, cu


class Kernel:
    """One of our own kernels."""

    capturable = True

    def __init__(self, function: Any, launch: Launch, table: np.ndarray, slots: list[int]) -> None:
        self.function, self.blocks, self.threads, self.slots = function, launch.blocks, launch.threads, slots
        # The driver takes a pointer to each argument, and copies the arguments before it returns.
        self._sizes = np.array(launch.sizes, np.int64)
        addresses, sizes = table.ctypes.data, self._sizes.ctypes.data
        pointers = [addresses + 8 * slot for slot in slots] + [sizes + 8 * n for n in range(len(launch.sizes))]
        self._pointers = np.array(pointers, np.uint64)
        self._arguments = self._pointers.ctypes.data
        self._node: Any = None

    def queue(self, stream: Any) -> None:
        check(cu.cuLaunchKernel(self.function, self.blocks, 1, 1, self.threads, 1, 1, 0, stream, self._arguments, 0))

    def add_to(self, graph: Any, after: list[Any]) -> Any:
        self._node = node = cu.CUDA_KERNEL_NODE_PARAMS()
        node.func, node.kernelParams = self.function, self._arguments
        node.gridDimX, node.gridDimY, node.gridDimZ = self.blocks, 1, 1
        node.blockDimX, node.blockDimY, node.blockDimZ = self.threads, 1, 1
        return check(cu.cuGraphAddKernelNode(graph, after, len(after), node))

    def patch(self, executable: Any, nodes: list[Any]) -> None:
        for node in nodes:
            check(cu.cuGraphExecKernelNodeSetParams(executable, node, self._node))


class Routine:
    """A library's call. Its kernels are its own affair, so it joins a graph as a child that is captured."""

    def __init__(self, card: Card, call: Any, table: np.ndarray, slots: list[int]) -> None:
        self.card, self.call, self.table, self.slots = card, call, table, slots
        self.capturable = call.capturable

    def queue(self, stream: Any) -> None:
        *pointers, workspace = self.table[self.slots].tolist()
        self.call.run(pointers, workspace, int(stream))

    @contextlib.contextmanager
    def _captured(self) -> Iterator[Any]:
        stream = self.card.capture_stream
        check(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            self.queue(stream)
        finally:
            child = check(cu.cuStreamEndCapture(stream))
        try:
            yield child
        finally:
            cu.cuGraphDestroy(child)

    def add_to(self, graph: Any, after: list[Any]) -> Any:
        with self._captured() as child:
            return check(cu.cuGraphAddChildGraphNode(graph, after, len(after), child))

    def patch(self, executable: Any, nodes: list[Any]) -> None:
        with self._captured() as child:
            for node in nodes:
                check(cu.cuGraphExecChildGraphNodeSetParams(executable, node, child))


class Stretch:
    """Steps that follow each other without the host. The first run warms the libraries up, and is not a graph."""

    def __init__(self, card: Card, steps: Sequence[Kernel | Routine], table: np.ndarray) -> None:
        self.card, self.steps, self.table = card, steps, table
        self._distinct = list(dict.fromkeys(steps))  # an unrolled loop has the same ones many times
        self._slots = np.array([slot for step in self._distinct for slot in step.slots], np.intp)
        self._owners = np.repeat(np.arange(len(self._distinct)), [len(step.slots) for step in self._distinct])
        self._replays = False
        self._executable: Owned | None = None

    def _build(self) -> Owned:
        self._executable = None
        self._graph = Owned(self.card, check(cu.cuGraphCreate(0)), cu.cuGraphDestroy)
        self._nodes: dict[Kernel | Routine, list[Any]] = {step: [] for step in self._distinct}
        last: list[Any] = []
        for step in self.steps:
            last = [step.add_to(self._graph.handle, last)]
            self._nodes[step] += last
        self._baked = self.table[self._slots]
        return Owned(self.card, check(cu.cuGraphInstantiate(self._graph.handle, 0)), cu.cuGraphExecDestroy)

    def _patched(self, executable: Owned) -> Owned:
        now = self.table[self._slots]
        changed = [self._distinct[number] for number in set(self._owners[now != self._baked].tolist())]
        self._executable = None  # it is of no use if this stops half way
        try:
            for step in changed:
                step.patch(executable.handle, self._nodes[step])
        except DriverError:  # a library may choose other kernels for other addresses
            return self._build()
        self._baked = now
        return executable

    def __call__(self) -> None:
        if self._replays:
            self._executable = self._build() if self._executable is None else self._patched(self._executable)
            check(cu.cuGraphLaunch(self._executable.handle, self.card.stream))
            return
        for step in self.steps:
            step.queue(self.card.stream)
        self._replays = len(self.steps) > 1
