"""What the stages of lowering say about a program's kernels and buffers, for any back end."""

import dataclasses
from typing import Any, NamedTuple, TypeVar


class LaunchGeometry(NamedTuple):
    """On a GPU, `blocks` of `threads`. On a CPU, that many tasks, which that many threads share."""

    blocks: Any
    threads: int


class Schedule(NamedTuple):
    """`kind` is "matrix" for a tiled product, and "flat" for any other loop nest."""

    kind: str
    threads: int


@dataclasses.dataclass(frozen=True)
class PreparedKernel:
    """One launch of a kernel. Launches of equal kernels have one `entry_name` and one `body_fingerprint`."""

    work_item_id: int
    entry_name: str
    argument_count: int
    body_fingerprint: str
    shared_memory_bytes: Any
    launch_geometry: LaunchGeometry
    schedule: Schedule
    operations: tuple[str, ...]  # the primitives that it computes
    ir: str = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True)
class ArtifactKernel:
    """The code of one launch. `source` is "generated", "library" or "handwritten"; equal code has one `kernel_id`."""

    source: str
    kernel_id: int
    work_item_id: int
    entry_name: str
    element_count: Any
    op_count: int
    input_layout_fingerprint: str
    output_layout_fingerprint: str
    code_format: str
    code_size: int
    required_features: tuple[str, ...]
    launch_geometry: LaunchGeometry


K = TypeVar("K", PreparedKernel, ArtifactKernel)


class Kernels(tuple[K, ...]):
    """The kernels of a program, in the order that they run."""

    def by_work_item(self, work_item_id: int) -> K:
        """The kernel of one step of the plan. Loops, branches and scalar code are steps too, but have no kernel."""
        for kernel in self:
            if kernel.work_item_id == work_item_id:
                return kernel
        raise KeyError(f"Work item {work_item_id} has no kernel. Those that do: {[x.work_item_id for x in self]}.")


class BufferSlot(NamedTuple):
    """`place` is "input", "constant" or "output", and `offset` a number among those; or "arena", and a byte in it."""

    place: str
    offset: Any
    byte_size: Any


class BufferPlan(NamedTuple):
    """The arrays in main memory that kernels work on, and the bytes of temporaries that one call needs."""

    buffers: tuple[BufferSlot, ...]
    arena_bytes: Any
