"""The short way through a jitted call: generated Python that checks, flattens and calls for one signature.

The source holds only names made here. Everything that comes from the user is passed in as an object.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from cotan._backends import dispatch
from cotan._backends.cpu import allocator
from cotan._core import hooks
from cotan._core.array import ArrayImpl, is_array_like, to_array, typeof
from cotan._core.config import settings
from cotan._core.device_array import DeviceArray
from cotan._core.jaxpr import ClosedJaxpr
from cotan._core.trace import Tracer, eval_trace, state
from cotan._core.tree import PyTreeDef, handler_for
from cotan._transforms.jit_arguments import Statics, classes_of

MISS = object()  # the arguments are of another signature


def never(args: Any, kwargs: Any) -> Any:
    return MISS


def plain_shapes(args: Any, kwargs: Any) -> tuple[Any, ...]:
    """The shapes of the arguments that are arrays: a quick guess at which shortcut a call needs."""
    return tuple([x.shape for x in (*args, *kwargs.values()) if isinstance(x, (ArrayImpl, np.ndarray))])


def _elements(x: Any, aval: Any) -> np.ndarray | None:
    """The elements of an argument, if it has this type. NumPy's are not copied, since the call ends first."""
    if type(x) is np.ndarray and x.dtype is aval.storage and x.flags.c_contiguous and x.flags.aligned:
        return x if x.shape == aval.shape and x.dtype is aval.dtype and not aval.weak_type else None
    if type(x) is not ArrayImpl and isinstance(x, (Tracer, ArrayImpl)):  # traced, or spread over devices
        return None
    return to_array(x)._numpy() if is_array_like(x) and typeof(x) is aval else None


class _Source:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {"MISS": MISS, "Array": ArrayImpl, "new": object.__new__}
        self._numbers = itertools.count()

    def given(self, value: Any) -> str:
        name = f"c{next(self._numbers)}"
        self.namespace[name] = value
        return name

    def assign(self, expression: str) -> str:
        name = f"v{next(self._numbers)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def miss_if(self, condition: str) -> None:
        self.lines.append(f"if {condition}: return MISS")

    def children(self, x: str, cls: type, data: Any, count: int) -> list[str]:
        """Check one container, and name its children."""
        self.miss_if(f"type({x}) is not {self.given(cls)}")
        if cls is type(None):
            return []
        if cls is dict:
            self.miss_if(f"len({x}) != {count}")
            return [self.assign(f"{x}.get({self.given(key)}, MISS)") for key in data]
        if cls is not tuple and cls is not list:
            pair, expected = self.assign(f"{self.given(handler_for(cls).to_iter)}({x})"), self.given(data)  # type: ignore[union-attr]
            self.miss_if(f"{pair}[1] is not {expected} and {pair}[1] != {expected}")
            x = self.assign(f"tuple({pair}[0])")
        self.miss_if(f"len({x}) != {count}")
        names = [f"v{next(self._numbers)}" for _ in range(count)]
        self.lines.append(f"[{', '.join(names)}] = {x}")
        return names

    def flatten(self, tree: PyTreeDef, statics: Statics) -> Iterator[str]:
        places = {place: (classes, value) for place, classes, value in statics}
        for x, part in zip(("args", "kwargs"), tree.children()):
            cls, data, count = part.nodes[0]  # type: ignore[misc]
            for place, child, below in zip(data or range(count), self.children(x, cls, data, count), part.children()):
                if place in places:
                    classes, value = map(self.given, places[place])
                    self.miss_if(
                        f"{child} is not {value} "
                        f"and ({self.given(classes_of)}({child}) != {classes} or {child} != {value})"
                    )
                    continue
                pending = [child]
                for node in below.nodes:
                    if node is None:
                        yield pending.pop()
                    else:
                        pending.extend(reversed(self.children(pending.pop(), *node)))

    def container(self, cls: type, data: Any, children: list[str]) -> str:
        listed = "".join(child + ", " for child in children)
        if cls is dict:
            return self.assign(
                "{" + ", ".join(f"{self.given(key)}: {child}" for key, child in zip(data, children)) + "}"
            )
        if cls is tuple or cls is list:
            return self.assign(f"({listed})" if cls is tuple else f"[{listed}]")
        return self.assign(f"{self.given(handler_for(cls).from_iter)}({self.given(data)}, ({listed}))")  # type: ignore[union-attr]

    def empty(self, shape: Any, dtype: np.dtype, nbytes: int, pooled: bool) -> str:
        if pooled:
            return self.assign(f"{self.given(allocator.pooled)}({shape}, {self.given(dtype)}, {nbytes})")
        return self.assign(f"{self.given(np.empty)}({shape}, {self.given(dtype)})")

    def direct_call(self, leaves: list[str], executable: Any) -> list[str]:
        inputs = []
        for x, aval in zip(leaves, map(self.given, executable.in_avals)):
            inputs.append(
                self.assign(
                    f"{x}._value if type({x}) is Array and {x}.aval is {aval} else {self.given(_elements)}({x}, {aval})"
                )
            )
            self.miss_if(f"{inputs[-1]} is None")
        outputs = [self.empty(x.shape, x.storage, x.nbytes, x.nbytes >= allocator.POOLED) for x in executable.out_avals]
        arena = (
            [self.empty((executable.arena,), np.dtype(np.uint8), executable.arena, True)] if executable.arena else []
        )
        fixed = map(self.given, (executable.descriptor, executable.callbacks))
        args = ", ".join([*fixed, *inputs, *map(self.given, executable.constants), *outputs, *arena])
        self.lines.append(f"{self.given(executable.native)}({args})")
        self.given(executable)  # its code lives as long as it does
        results = [self.assign("new(Array)") for _ in outputs]
        for result, value, aval in zip(results, outputs, executable.out_avals):
            self.lines.append(f"{result}.aval, {result}._value = {self.given(aval)}, {value}")
        return results

    def routed_call(self, leaves: list[str], jaxpr: ClosedJaxpr, donated: tuple[int, ...]) -> list[str]:
        for x, aval in zip(leaves, map(self.given, jaxpr.in_avals)):
            self.miss_if(
                f"{x}.aval is not {aval} if type({x}) is {self.given(DeviceArray)} "
                f"else {self.given(_elements)}({x}, {aval}) is None"
            )
        return self._executed(leaves, jaxpr, donated)

    def dispatched_call(self, leaves: list[str], jaxpr: ClosedJaxpr, donated: tuple[int, ...]) -> list[str]:
        for x, aval in zip(leaves, map(self.given, jaxpr.in_avals)):
            self.miss_if(
                f"{x}.aval is not {aval} if type({x}) is Array else {self.given(_elements)}({x}, {aval}) is None"
            )
        return self._executed(leaves, jaxpr, donated)

    def _executed(self, leaves: list[str], jaxpr: ClosedJaxpr, donated: tuple[int, ...]) -> list[str]:
        results = self.assign(f"{self.given(dispatch.execute)}({self.given(jaxpr)}, [{', '.join(leaves)}], {donated})")
        return [f"{results}[{n}]" for n in range(len(jaxpr.outvars))]


def make_shortcut(
    jaxpr: ClosedJaxpr, in_tree: PyTreeDef, statics: Statics, out_tree: PyTreeDef, donated: tuple[int, ...]
) -> Callable[[Any, Any], Any]:
    """A function of `(args, kwargs)` that runs the jaxpr under the present options, or gives `MISS`."""
    source = _Source()
    options = f"{source.given(settings)}.key is not {source.given(settings.key)}"
    source.miss_if(f"{source.given(state)}.trace is not {source.given(eval_trace)} or {options}")
    leaves = list(source.flatten(in_tree, statics))
    if hooks.accelerators:
        results = source.routed_call(leaves, jaxpr, donated)
    elif donated or dispatch.runs_behind(executable := dispatch.executable_for(jaxpr)):
        results = source.dispatched_call(leaves, jaxpr, donated)
    else:
        results = source.direct_call(leaves, executable)
    source.lines.append(f"return {out_tree._fold(results, source.container)}")
    exec(compile("\n    ".join(["def call(args, kwargs):", *source.lines]), __file__, "exec"), source.namespace)
    return source.namespace["call"]
