"""The ahead-of-time stages of a function that runs on a mesh. Their figures are those of one device."""

from collections.abc import Sequence
from typing import Any

from cotan._core.avals import ShapeDtypeStruct, same_type
from cotan._core.sharding import NamedSharding
from cotan._core.trace import Tracer
from cotan._parallel.dispatch import put_on_mesh
from cotan._parallel.program import Program, meshes_of, program_for
from cotan._transforms import jit_arguments as arguments
from cotan._transforms.ahead_of_time import Compiled, CompilerOptions, Lowered, Placement, Traced
from cotan._transforms.resharding import described_results
from cotan.lax._refs import takes_refs


class _OnMesh:
    _staged: Any
    _program: Any
    _donated: tuple[int, ...]
    in_tree: Any
    out_tree: Any

    def _partition(self, partitioned: Program) -> None:
        self._partitioned, self._program, self._donated = partitioned, partitioned.local, ()

    @property
    def out_info(self) -> Any:
        """The shapes, dtypes and shardings of the results."""
        pairs = zip(self._partitioned.out_avals, self._partitioned.out_shardings)
        return self.out_tree.unflatten(
            ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding, weak_type=x.weak_type) for x, sharding in pairs
        )

    def cost_analysis(self) -> dict[str, float]:
        """One device's arithmetic operations, the bytes that it reads and writes, and the bytes that it sends."""
        return super().cost_analysis() | {"bytes sent": self._partitioned.traffic()}  # type: ignore[misc]

    def _summary(self) -> str:
        program = self._partitioned
        held = [sum(x.nbytes for x in avals) for avals in (program.local.in_avals[1:], program.local.out_avals)]
        lines = [
            f"// {program.grid.size} devices, each with {held[0]} bytes of arguments and {held[1]} bytes of results, "
            f"sending {program.traffic():.0f} bytes"
        ]
        # An axis may have any name, and a line break in one must not end the comment.
        return "\n".join(lines + [f"// {' '.join(line.splitlines())}" for line in program.collectives()]) + "\n"


class MeshCompiled(_OnMesh, Compiled):
    """A function compiled for a mesh, and for one set of types and shardings."""

    def __init__(self, parts: Sequence[Any], partitioned: Program, place: Placement) -> None:
        super(Compiled, self).__init__(parts, place)
        self._partition(partitioned)
        donated, on_cpus = self.donate_argnums, place.backend == "cpu"
        self._executable = partitioned.executable(donated) if on_cpus else partitioned.on_accelerators(donated)[0]

    @property
    def input_shardings(self) -> Any:
        """The shardings of `(args, kwargs)`."""
        return self.in_tree.unflatten(self._partitioned.in_shardings[len(self._staged.captured) :])

    @property
    def output_shardings(self) -> Any:
        """The shardings of the results."""
        return self.out_tree.unflatten(self._partitioned.out_shardings)

    def as_text(self) -> str:
        """The collectives, and then one device's kernels."""
        return self._summary() + super().as_text()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves, tree, avals = arguments.flatten_arguments(self._function, (args, kwargs))
        if (
            tree != self.in_tree
            or not all(map(same_type, avals, self._avals))
            or any(isinstance(x, Tracer) for x in leaves)
        ):
            return super().__call__(*args, **kwargs)  # which says what is wrong
        program = self._partitioned
        placed = list(map(put_on_mesh, [*self._staged.captured, *leaves], program.in_shardings))
        for position in self.donate_argnums:
            if hasattr(leaves[position], "delete") and leaves[position] is not placed[position]:
                leaves[position].delete()
        return self.out_tree.unflatten(program(placed, donated=self.donate_argnums))


class MeshLowered(_OnMesh, Lowered):
    """A function as the program that each device runs."""

    def __init__(self, parts: Sequence[Any], given: Sequence[Any], place: Placement | None) -> None:
        partitioned = program_for(parts[2].jaxpr, given)
        super().__init__(parts, place or Placement((partitioned.grid.devices or ["cpu"])[0]))
        self._partition(partitioned)
        self._replicas = partitioned.grid.size

    def as_text(self, dialect: str | None = None, *, debug_info: bool = False) -> str:
        """Every collective with its bytes, and then one device's program."""
        if self._is_stablehlo(dialect):
            return self._summary() + super().as_text(dialect, debug_info=debug_info)
        return super().as_text(dialect) if dialect == "llvm" else f"{self._summary()}{self._program}"

    def compile(self, compiler_options: CompilerOptions | None = None) -> MeshCompiled:
        """Make the machine code. Options for XLA are ignored."""
        return MeshCompiled(self._parts, self._partitioned, self._place)


class MeshTraced(Traced):
    """A function as a jaxpr, with the shardings of its arguments."""

    def __init__(self, parts: Sequence[Any], given: Sequence[Any]) -> None:
        super().__init__(parts, Placement())
        self._given = given

    @property
    def out_info(self) -> Any:
        """The shapes and dtypes of the results, and their shardings where those are stated."""
        return self.out_tree.unflatten(described_results(self._staged.jaxpr))

    def lower(self, *, lowering_platforms: tuple[str, ...] | None = None) -> MeshLowered:
        """Partition the jaxpr."""
        place = None if lowering_platforms is None else self._place_on(lowering_platforms)
        return MeshLowered(self._parts, self._given, place)


def traced_on_mesh(parts: Sequence[Any], leaves: Sequence[Any]) -> MeshTraced | None:
    """The first stage of a function that involves a mesh, or None for one that does not."""
    staged = parts[2]
    found = [
        getattr(x, "sharding", None) if getattr(x, "committed", True) else None for x in (*staged.captured, *leaves)
    ]
    given = [x if isinstance(x, NamedSharding) and not x.mesh.empty else None for x in found]
    if takes_refs(staged.jaxpr) or not (any(given) or meshes_of(staged.jaxpr)):
        return None
    return MeshTraced(parts, given)
