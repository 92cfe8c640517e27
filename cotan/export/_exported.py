"""`Exported`, a traced function that can be called and differentiated, and `export`, which makes one."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from cotan._core.array import typeof
from cotan._core.devices import default_backend
from cotan._core.jaxpr import ClosedJaxpr
from cotan._core.sharding import NamedSharding, PartitionSpec
from cotan._core.source import with_user_line
from cotan._core.staging import trace_closed
from cotan._core.symbolic.solving import solvable
from cotan._core.symbolic.specializing import symbolic_sizes
from cotan._core.trace import eval_trace, set_current_trace, state
from cotan._core.tree import PyTreeDef, leaf_paths, tree_flatten, tree_structure
from cotan._transforms.autodiff import vjp
from cotan._transforms.boundary import api_boundary
from cotan._transforms.jit import PjitFunction, jit
from cotan.export._meshes import boundary_shardings, device_count
from cotan.lax._custom_derivatives import custom_vjp
from cotan.lax._refs import takes_refs
from cotan.lax._sized_call import call_for_shapes

VERSION = 1


@dataclasses.dataclass(frozen=True, repr=False)
class DisabledSafetyCheck:
    """A check that calling an exported function leaves out."""

    name: str

    @classmethod
    def platform(cls) -> "DisabledSafetyCheck":
        """Allow a call on a platform that the function was not exported for."""
        return cls("platform")

    @classmethod
    def custom_call(cls, target_name: str) -> "DisabledSafetyCheck":
        """Allow one of XLA's custom calls. It changes nothing, since an exported program has none."""
        return cls(f"custom_call:{target_name}")

    def is_custom_call(self) -> str | None:
        """The target, if `custom_call` made this."""
        return self.name.removeprefix("custom_call:") if self.name.startswith("custom_call:") else None

    def __repr__(self) -> str:
        return self.name


def default_export_platform() -> str:
    """The platform of the default device, such as "cpu" or "cuda"."""
    backend = default_backend()
    return "cuda" if backend == "gpu" else backend


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Exported:
    """A function as a program, with the structure and the types of its `(args, kwargs)` and of its result."""

    __module__ = "cotan.export"

    fun_name: str
    in_tree: PyTreeDef
    out_tree: PyTreeDef
    platforms: tuple[str, ...]
    disabled_safety_checks: tuple[DisabledSafetyCheck, ...]
    _jaxpr: ClosedJaxpr
    _loaded: bool = False  # a loaded function has only the derivatives that were stored with it
    _stored_vjp: "Exported | None" = None

    calling_convention_version = VERSION

    @property
    def in_avals(self) -> tuple[Any, ...]:
        """The type of each flat argument."""
        return tuple(self._jaxpr.in_avals)

    @property
    def out_avals(self) -> tuple[Any, ...]:
        """The type of each flat result."""
        return tuple(self._jaxpr.out_avals)

    @property
    def nr_devices(self) -> int:
        """The size of the largest mesh that the program uses, or 1."""
        return device_count(self._jaxpr)

    @property
    def ordered_effects(self) -> tuple[Any, ...]:
        """The program's effects, all of which happen in order."""
        return tuple(self._jaxpr.effects)

    @property
    def unordered_effects(self) -> tuple[Any, ...]:
        """None: see `ordered_effects`."""
        return ()

    @property
    def module_kept_var_idx(self) -> tuple[int, ...]:
        """The flat arguments that the program takes: all of them."""
        return tuple(range(len(self.in_avals)))

    @property
    def uses_global_constants(self) -> bool:
        """Whether the program has symbolic sizes."""
        return bool(symbolic_sizes(self._jaxpr))

    def in_shardings_jax(self, mesh: Any) -> tuple[NamedSharding | None, ...]:
        """How each flat argument is to lie on `mesh`, or None where the function leaves that open."""
        return _on_mesh(boundary_shardings(self._jaxpr)[0], mesh)

    def out_shardings_jax(self, mesh: Any) -> tuple[NamedSharding | None, ...]:
        """How each flat result will lie on `mesh`, or None where the function leaves that open."""
        return _on_mesh(boundary_shardings(self._jaxpr)[1], mesh)

    def mlir_module(self) -> str:
        """The program as the text of a StableHLO module. Its sizes must be fixed."""
        from cotan._backends.xla.module import lower

        if self.uses_global_constants:
            raise NotImplementedError(with_user_line("StableHLO is written only for fixed sizes. Export for some."))
        return lower(self._jaxpr, self.fun_name, ()).text

    def has_vjp(self) -> bool:
        """Whether the function can be differentiated."""
        return not self._loaded or self._stored_vjp is not None

    def vjp(self) -> "Exported":
        """The function from the flat arguments and a cotangent of each flat result to those of the arguments."""
        if not self._loaded:
            return self._derived_vjp
        if self._stored_vjp is None:
            message = f"No VJP is available for {self.fun_name}. Serialize it with a higher `vjp_order`."
            raise ValueError(with_user_line(message))
        return self._stored_vjp

    @functools.cached_property
    def _derived_vjp(self) -> "Exported":
        count = len(self.in_avals)

        def pull_back(*args: Any) -> Sequence[Any]:
            return vjp(self._jaxpr, *args[:count])[1](list(args[count:]))

        with set_current_trace(eval_trace):
            return self._with_vjp_program(trace_closed(pull_back, self._vjp_avals()[0]))

    def _vjp_avals(self) -> tuple[list[Any], list[Any]]:
        inputs, outputs = ([aval.to_tangent_aval() for aval in avals] for avals in (self.in_avals, self.out_avals))
        return [*self.in_avals, *outputs], inputs

    def _with_vjp_program(self, jaxpr: ClosedJaxpr) -> "Exported":
        in_tree, out_tree = tree_structure(((0,) * len(jaxpr.invars), {})), tree_structure((0,) * len(jaxpr.outvars))
        name = f"{self.fun_name}_vjp"
        return dataclasses.replace(self, fun_name=name, in_tree=in_tree, out_tree=out_tree, _jaxpr=jaxpr)

    def serialize(self, vjp_order: int = 0) -> bytearray:
        """Bytes for `deserialize`. The loaded function can be differentiated `vjp_order` times, in reverse mode."""
        from cotan.export._serialization import serialize

        return bytearray(serialize(self, vjp_order))

    @api_boundary
    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the function, eagerly or under any transformation. One compilation serves all symbolic sizes."""
        platform = default_export_platform()
        if platform not in self.platforms and DisabledSafetyCheck.platform() not in self.disabled_safety_checks:
            raise ValueError(
                with_user_line(
                    f"Function '{self.fun_name}' was exported for platforms '{self.platforms}' but it is used on "
                    f"'{platform}'. Add that to `platforms`, or export with DisabledSafetyCheck.platform()."
                )
            )
        return (self._jitted if state.trace is eval_trace else self._apply)(*args, **kwargs)

    @functools.cached_property
    def _jitted(self) -> Callable[..., Any]:
        # Nothing differentiates an eager call, and without its rule the program's code is shared among sizes.
        def call(*args: Any, **kwargs: Any) -> Any:
            return self.out_tree.unflatten(self._run(*self._checked_leaves(args, kwargs)))

        call.__name__ = self.fun_name
        return jit(call)

    def _apply(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves = self._checked_leaves(args, kwargs)
        return self.out_tree.unflatten((self._run_with_stored_vjp if self._loaded else self._run)(*leaves))

    @functools.cached_property
    def _names(self) -> list[str]:
        args, kwargs = self.in_tree.children()
        return [f"args{path}" for path in leaf_paths(args)] + [f"kwargs{path}" for path in leaf_paths(kwargs)]

    def _checked_leaves(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        leaves, tree = tree_flatten((args, kwargs))
        if tree != self.in_tree:
            raise ValueError(
                with_user_line(
                    "The invocation args and kwargs must have the same pytree structure as when the function "
                    f"'{self.fun_name}' was exported: expected {self.in_tree}, but got {tree}."
                )
            )
        for name, x, aval in zip(self._names, leaves, self.in_avals):
            if (dtype := typeof(x).dtype) != aval.dtype:
                message = f"Dtype mismatch for {name}: expected {aval.dtype} and called with {dtype}. Use `.astype`."
                raise ValueError(with_user_line(message))
        return leaves

    def _run(self, *leaves: Any) -> list[Any]:
        return call_for_shapes(self._jaxpr, leaves, self.fun_name, self._names)

    @functools.cached_property
    def _run_with_stored_vjp(self) -> Callable[..., list[Any]]:
        run = custom_vjp(lambda *leaves: self._run(*leaves))
        run.defvjp(lambda *leaves: (run(*leaves), leaves), lambda leaves, given: self.vjp().call(*leaves, *given))
        return run

    def __repr__(self) -> str:
        return f"Exported(fun_name={self.fun_name}, ...)"


def _on_mesh(specs: Sequence[PartitionSpec | None], mesh: Any) -> tuple[NamedSharding | None, ...]:
    return tuple(None if spec is None else NamedSharding(mesh, spec) for spec in specs)


def check_sizes(jaxpr: ClosedJaxpr, name: str) -> None:
    """Refuse a program that has a size which the shapes of its arguments do not determine."""
    dims = symbolic_sizes(jaxpr)
    if len({dim.scope for dim in dims}) > 1:
        raise ValueError(
            with_user_line(
                f"Invalid mixing of symbolic scopes in {name}. "
                "Make all its sizes in one call of symbolic_shape, or pass the same `scope` to each."
            )
        )
    known = solvable(jaxpr.in_avals)
    if unknown := sorted({variable for dim in dims for variable in dim.variables} - known):
        raise ValueError(
            with_user_line(
                f"Encountered dimension variable '{unknown[0]}' that is not appearing in the shapes of the function "
                f"arguments of {name}. Give it an argument with that size, even an empty one such as "
                f"ShapeDtypeStruct((0, {unknown[0]}), float32)."
            )
        )


def export(
    fun_jit: Any, *, platforms: Sequence[str] | None = None, disabled_checks: Sequence[DisabledSafetyCheck] = ()
) -> Callable[..., Exported]:
    """A function that takes `fun_jit`'s arguments, or `ShapeDtypeStruct`s for them, and gives an `Exported`.

    The shapes may be symbolic. `platforms` are those that it may be called on, by default the present one.
    """
    if not isinstance(fun_jit, PjitFunction):
        raise ValueError(with_user_line(f"Function to be exported must be the result of `jit` but is: {fun_jit}"))
    if isinstance(platforms, str):
        raise TypeError(with_user_line(f"platforms must be a sequence of names, such as [{platforms!r}]."))

    @api_boundary
    def export_for(*args: Any, **kwargs: Any) -> Exported:
        traced, name = fun_jit.trace(*args, **kwargs), fun_jit._name
        if traced._staged.captured or takes_refs(traced.jaxpr):
            message = f"{name} cannot be exported: it takes a Ref, or closes over one or over a traced value."
            raise ValueError(with_user_line(message + " Pass arrays as arguments."))
        check_sizes(traced.jaxpr, name)
        allowed = (default_export_platform(),) if platforms is None else tuple(platforms)
        return Exported(name, traced.in_tree, traced.out_tree, allowed, tuple(disabled_checks), traced.jaxpr)

    return export_for
