"""A program partitioned for its meshes and its arguments' shardings, and running it on their devices."""

import functools
import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan._backends import dispatch, routing
from cotan._backends.cpu.target import thread_count
from cotan._core import config, dtypes, events
from cotan._core.array import ArrayImpl, to_array
from cotan._core.avals import ShapedArray
from cotan._core.config import settings
from cotan._core.device_array import DeviceArray
from cotan._core.devices import host, job
from cotan._core.jaxpr import ClosedJaxpr, all_equations
from cotan._core.mesh import with_devices
from cotan._core.sharding import UNCONSTRAINED, NamedSharding, checked_axes
from cotan._core.source import with_user_line
from cotan._core.staging import trace_closed
from cotan._core.trace import eval_trace, set_current_trace
from cotan._parallel.arrays import ShardedArray, distribute
from cotan._parallel.exchange import COMMUNICATES, Collective, Member, combine_reductions, exchanges
from cotan._parallel.flatten import flatten, plain
from cotan._parallel.grid import Grid, Layout, fits_with, incompatible, used_axes
from cotan._parallel.partitioner import Block, Partitioner
from cotan._parallel.propagation import Propagation
from cotan._parallel.threads import ThreadTransport, run_together
from cotan.interpreters import partial_eval as pe


def meshes_of(closed: ClosedJaxpr) -> list[Any]:
    """The meshes that a program's `shard_map`s and constraints mention."""
    if meshes_of not in closed.memo:
        found = []
        for eqn in all_equations(closed.jaxpr):
            if eqn.primitive.name in ("shard_map", "sharding_constraint"):
                found.append(eqn.params["mesh"] if "mesh" in eqn.params else eqn.params["sharding"].mesh)
        closed.memo[meshes_of] = list(dict.fromkeys(found))
    return closed.memo[meshes_of]


def _grid_for(closed: ClosedJaxpr, given: Sequence[NamedSharding | None]) -> Grid:
    """A grid for the program's own meshes, and for as many of the arguments' as fit with those."""
    of_arguments = list(dict.fromkeys(sharding.mesh for sharding in given if sharding is not None))
    meshes: list[Any] = []
    for mesh in meshes_of(closed):
        if not fits_with(mesh, meshes):
            raise incompatible(meshes[0], mesh)
        meshes.append(mesh)
    own = [mesh for mesh in meshes if not mesh.manual_axes]
    for mesh in of_arguments:
        if fits_with(mesh, meshes):
            meshes.append(mesh)
            continue
        first = with_devices(meshes[0], *meshes)
        if set(getattr(first, "flat_devices", [None])) != set(getattr(mesh, "flat_devices", ())):
            raise incompatible(first, mesh)
    # Results are described as the arguments are, if they can be; but the types' explicit axes must be in the mesh.
    ordered = [mesh for mesh in of_arguments if mesh in meshes] + own + meshes
    return Grid(list(dict.fromkeys(ordered)))


def _traffic(collective: Collective, nbytes: int) -> float:
    """The bytes that one device sends, on a ring."""
    share = (collective.size - 1) / collective.size
    factors = {"all-reduce": 2 * share, "all-gather": collective.size - 1, "collective-permute": 1}
    return nbytes * factors.get(collective.kind, share)


class Program:
    """`local` is the per-device jaxpr. It takes the device's position, and then its block of each argument."""

    def __init__(self, closed: ClosedJaxpr, given: Sequence[NamedSharding | None]) -> None:
        self.grid = grid = _grid_for(closed, given)
        self.in_avals, self.out_avals = closed.in_avals, closed.out_avals
        self.transport: Any = ThreadTransport(grid)
        if grid.devices is not None and job.processes > 1:
            from cotan._parallel.mpi import MpiTransport

            self.transport = MpiTransport(grid)
        with set_current_trace(eval_trace), checked_axes(frozenset()):
            flat = pe.dce_closed_jaxpr(flatten(closed), [True] * len(closed.outvars), True)[0]
            plan = Propagation(grid)
            usable = [x if x is not None and with_devices(x.mesh, *grid.meshes) in grid.meshes else None for x in given]
            for var, sharding in zip(flat.invars, usable):
                if sharding is not None:
                    plan.fix(var, sharding)
            plan.run(flat)
            known = dict(zip(flat.invars, usable)) | _stated_shardings(flat)
            self.in_shardings = [x or grid.sharding(plan.layout(var)) for var, x in zip(flat.invars, usable)]
            self.out_shardings = [
                self._result_sharding(aval, plan.layout(atom), known.get(atom), usable)
                for atom, aval in zip(flat.outvars, self.out_avals)
            ]
            self.local = self._write(flat, plan)
        self._executables: dict[Any, Any] = {}

    def _layout(self, sharding: NamedSharding, aval: Any) -> Layout:
        return self.grid.layout(sharding.mesh, sharding.spec, aval.ndim)

    def _result_sharding(self, aval: Any, layout: Layout, stated: Any, of_arguments: Sequence[Any]) -> NamedSharding:
        grid, typed = self.grid, aval._sharding
        if typed is not None or any(mesh.explicit_axes for mesh in grid.meshes[:1]):
            # Over explicit axes, the result lies as its type says.
            mesh = grid.meshes[0] if typed is None else with_devices(typed.mesh, *grid.meshes)
            explicit = grid.axes(mesh, mesh.explicit_axes)
            base = ((),) * aval.ndim if typed is None else self._layout(typed, aval)
            layout = tuple(
                first if first else tuple(axis for axis in axes if axis not in explicit and axis not in used_axes(base))
                for first, axes in zip(base, layout)
            )
            if stated is None and typed is not None and layout == base:
                return NamedSharding(mesh, typed.spec)
        for sharding in (stated, *of_arguments):
            if sharding is None or len(sharding.spec) > aval.ndim or UNCONSTRAINED in tuple(sharding.spec):
                continue
            if self._layout(sharding, aval) == layout and (sharding is stated or not sharding.mesh.explicit_axes):
                return sharding.update(mesh=with_devices(sharding.mesh, *grid.meshes))
        return grid.sharding(layout)

    def _write(self, flat: ClosedJaxpr, plan: Propagation) -> ClosedJaxpr:
        inputs = list(map(self._layout, self.in_shardings, self.in_avals))
        outputs = list(map(self._layout, self.out_shardings, self.out_avals))

        def on_one_device(position: Any, *blocks: Any) -> list[Any]:
            partitioner = Partitioner(plan, Member(self.grid, position, self.transport), {})
            return partitioner.run(flat, list(map(Block, blocks, inputs)), outputs)

        avals = [
            plain(aval).update(shape=x.shard_shape(aval.shape)) for aval, x in zip(self.in_avals, self.in_shardings)
        ]
        local = combine_reductions(trace_closed(on_one_device, [ShapedArray((), dtypes.int32), *avals]))
        # Blocks are handed to native code as having these shapes.
        for found, aval, sharding in zip(local.out_avals, self.out_avals, self.out_shardings):
            assert (found.shape, found.dtype) == (sharding.shard_shape(aval.shape), aval.dtype), (found, aval, sharding)
        return local

    def collectives(self) -> list[str]:
        """A line for each array that a collective moves, with the bytes that each device contributes."""
        lines = []
        for collective, avals, times in exchanges(self.local.jaxpr):
            place = f"over {self.grid.describe(collective.axes)} ({collective.size} devices)"
            repeats = f", {times} times" if times != 1 else ""
            lines += [f"{collective.kind} {x.str_short(True)} {place}: {x.nbytes} bytes{repeats}" for x in avals]
        return lines

    def traffic(self) -> float:
        """The bytes that each device sends in one call."""
        found = exchanges(self.local.jaxpr)
        return math.fsum(times * _traffic(what, x.nbytes) for what, avals, times in found for x in avals)

    def outline(self) -> list[str]:
        """The devices, collectives and operations, on all of which the processes of a job must agree."""
        steps = [
            f"{eqn.primitive} giving {[var.aval for var in eqn.outvars]}" for eqn in all_equations(self.local.jaxpr)
        ]
        details = [str(collective) for collective, _, _ in exchanges(self.local.jaxpr)]
        return [f"devices {self.grid.devices} in a grid {self.grid.sizes}", *self.collectives(), *details, *steps]

    @functools.cached_property
    def fingerprint(self) -> bytes:
        return hashlib.sha256("\n".join(self.outline()).encode()).digest()

    def threads(self) -> Any:
        """A context for compiling. The devices of a process have a thread each, and share the rest."""
        local = self.grid.size if job.processes == 1 else 1
        return config.num_threads(max(1, thread_count() - local + 1))

    def executable(self, donated: tuple[int, ...] = ()) -> Any:
        key = settings.key, events.recorder is not None, donated
        if key not in self._executables:
            with self.threads(), host:
                executable = dispatch.executable_for(self.local, tuple(n + 1 for n in donated))
            self._executables[key] = executable
        return self._executables[key]

    def _interpret(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [to_array(x)._numpy() for x in self.local(*map(ArrayImpl, self.local.in_avals, inputs))]

    def _blocks(self, x: Any, sharding: NamedSharding) -> dict[Any, Any]:
        if type(x) is ShardedArray and (x._sharding is sharding or x._sharding == sharding):
            return x.blocks()
        return distribute(x, sharding.update(mesh=with_devices(sharding.mesh, *self.grid.meshes))).blocks()

    def on_accelerators(self, donated: tuple[int, ...] = ()) -> tuple[Any, list[Any]]:
        """The program compiled for the grid's devices, and each one's position as a buffer."""
        devices: Any = self.grid.devices
        platform, key = devices[0].client, (settings.key, events.recorder is not None, donated)
        if any(device.client is not platform for device in devices):
            raise ValueError(with_user_line(f"A mesh needs devices of one kind, but this one has {list(devices)}."))
        if key not in self._executables:
            aval = self.local.in_avals[0]
            positions = [platform.put(np.array(n, np.int32), aval, device) for n, device in enumerate(devices)]
            program = routing.compiled(self.local, platform.compile_together, devices, tuple(n + 1 for n in donated))
            self._executables[key] = program, positions
        return self._executables[key]

    def _on_accelerators(
        self, devices: Sequence[Any], args: Sequence[Any], donated: tuple[int, ...]
    ) -> list[list[Any]]:
        program, positions = self.on_accelerators(donated)
        inputs = [[first] for first in positions]
        for x, sharding in zip(args, self.in_shardings):
            blocks = self._blocks(x, sharding)
            for buffers, device in zip(inputs, devices):
                buffers.append(blocks[device].buffer())
            del blocks
        for position in donated:
            to_array(args[position]).delete()
        for buffers, device in zip(inputs, devices):
            routing.unshare(buffers, self.local.in_avals, [n + 1 for n in donated], device)
        return [
            [DeviceArray(aval, buffer, device) for aval, buffer in zip(self.local.out_avals, buffers)]
            for device, buffers in zip(devices, program(inputs))
        ]

    def _on_cpus(
        self, devices: Sequence[Any], mine: list[int], args: Sequence[Any], interpret: bool, donated: tuple[int, ...]
    ) -> Any:
        blocks = list(map(self._blocks, args, self.in_shardings))
        communicates = COMMUNICATES <= self.local.effects
        if mine and communicates and job.processes > 1:
            self.transport.agree(self)
        run = self._interpret if interpret or not mine else self.executable(donated)
        for n in donated:
            # A block that anything else can see, such as a replica, is copied.
            blocks[n] = {device: ArrayImpl(self.local.in_avals[n + 1], x) for device, x in blocks[n].items()}
            to_array(args[n]).delete()
            blocks[n] = {device: dispatch.take_over(x) for device, x in blocks[n].items()}

        def work(position: int) -> list[np.ndarray]:
            with host:
                return run([np.array(position, np.int32), *[block[devices[position]] for block in blocks]])

        with set_current_trace(eval_trace):
            if len(mine) <= 1 or (interpret and not communicates):
                return list(map(work, mine))
            return run_together(len(devices), work)

    def __call__(
        self, args: Sequence[Any], interpret: bool = False, donated: tuple[int, ...] = ()
    ) -> list[ShardedArray]:
        """The results. The arguments at the positions in `donated` are deleted."""
        devices = self.grid.devices
        if devices is None:
            raise ValueError(
                with_user_line(f"{self.grid.meshes[0]} has no devices to run on. Put a Mesh in force with set_mesh.")
            )
        mine = [n for n, device in enumerate(devices) if device.process_index == job.index]
        if any(device.client for device in devices):
            results = self._on_accelerators(devices, args, donated)
        else:
            results = self._on_cpus(devices, mine, args, interpret or settings.cotan_interpret, donated)
        return [
            ShardedArray(aval, sharding, {devices[position]: found[n] for position, found in zip(mine, results)})
            for n, (aval, sharding) in enumerate(zip(self.out_avals, self.out_shardings))
        ]


def _stated_shardings(flat: ClosedJaxpr) -> dict[Any, NamedSharding]:
    stated = {}
    for eqn in flat.eqns:
        if eqn.primitive.name == "sharding_constraint":
            stated[eqn.outvars[0]] = eqn.params["sharding"]
        elif eqn.primitive.name == "shard_map":
            stated.update(zip(eqn.outvars, [NamedSharding(eqn.params["mesh"], x) for x in eqn.params["out_specs"]]))
    return stated


def program_for(closed: ClosedJaxpr, given: Sequence[NamedSharding | None]) -> Program:
    """The partitioned program, which is made once for as long as the jaxpr lives."""
    key = (Program, settings.key, *given)
    if (program := closed.memo.get(key)) is None:
        program = closed.memo[key] = Program(closed, given)
    return program
