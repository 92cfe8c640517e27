"""Faults to plant in the compiler, which show that the fuzzer can fail: `make fuzz ARGS="--plant fusion"`."""

import itertools
import os
import signal
from unittest import mock

from cotan._backends.cpu import executable
from cotan._compiler import fusion, index, planning

_keeps_position, _can_overwrite = fusion._keeps_position, planning.BlockPlanner._can_overwrite


def _any_view_keeps_position(node, number):
    """Kernels are fused although one reads the other's result at other positions."""
    return (node.op == "view" and node.args[number].size == node.size) or _keeps_position(node, number)


def _within_by_one_too_many(position, size):
    """The guard of an index that can be one past the end is dropped."""
    low, high = index.bounds(position)
    return index.at_most(0, low) and index.at_most(high, size)


def _overwrites_what_is_still_read(planner, source, node, number):
    """An update works in place although a later step reads the old value."""
    with mock.patch.dict(planner.ordering.readers, {source: []}), mock.patch.object(planner, "results", set()):
        return _can_overwrite(planner, source, node, number)


def _with_threads(mishap):
    """Any compilation for several threads ends in `mishap`."""
    make_plan = executable.make_plan
    broken = lambda nodes, graph, machine, *more: (
        mishap() if machine.threads > 1 else make_plan(nodes, graph, machine, *more)
    )
    return mock.patch.object(executable, "make_plan", broken)


FAULTS = {
    "crash": _with_threads(lambda: os.kill(os.getpid(), signal.SIGKILL)),
    "hang": _with_threads(lambda: all(itertools.repeat(True))),
    "fusion": mock.patch.object(fusion, "_keeps_position", _any_view_keeps_position),
    "index": mock.patch.object(index, "is_within", _within_by_one_too_many),
    "update": mock.patch.object(planning.BlockPlanner, "_can_overwrite", _overwrites_what_is_still_read),
}
