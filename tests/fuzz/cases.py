"""A case: the seeds and types from which a program is built, and the settings to run it under."""

import math
import random
from typing import NamedTuple

import random_programs
from meshes import mesh_of, random_sharding

import cotan
from fuzz import any_size, operations
from fuzz.checking import Settings
from fuzz.probes import PROBES

JAX_SHARE = 0.05
STEPS = {f.__name__: f for f in (*operations.OPERATIONS, operations.constrain)} | PROBES
_WHOLE = [f.__name__ for f in operations.OPERATIONS]
_MESHES = [{"d": 2}, {"d": 4}, {"a": 2, "b": 2}, {"a": 2, "b": 3}, {"a": 2, "one": 1, "b": 2, "c": 2}]
_LARGE = 150_000  # elements, beyond the compiler's thresholds for streams, tiles and panels


class Case(NamedTuple):
    inputs: tuple  # of (shape, dtype)
    steps: tuple  # of (name, seed)
    limit: int  # elements in a value, roughly
    longest: int = 3  # steps in a nested part
    batch: int = 0  # the length of a first axis that the program is mapped over
    symbolic: str = ""  # "batch", "axes" or nothing
    base: Settings = Settings()

    @property
    def types(self):
        return [((self.batch,) * (self.batch > 0) + shape, dtype) for shape, dtype in self.inputs]

    @property
    def arguments(self):
        return [random_programs.whole_numbers(n, *each) for n, each in enumerate(self.types)]

    @property
    def settings(self):
        settings, shapes = self.base, [shape for shape, _ in self.types]
        if self.symbolic == "axes":
            return settings._replace(symbolic=tuple(", ".join(map(any_size.size_name, shape)) for shape in shapes))
        if self.symbolic and self.batch:
            return settings._replace(symbolic=("b, ...",) * len(shapes))
        if settings.mesh:
            rng, mesh = random.Random(self.limit), mesh_of(**settings.mesh)
            return settings._replace(specs=tuple(tuple(random_sharding(rng, mesh, shape).spec) for shape in shapes))
        return settings

    def function(self, *inputs):
        if self.symbolic == "axes":
            return any_size.program(self, inputs)
        return (cotan.vmap(self._built) if self.batch else self._built)(*inputs)

    def _built(self, *inputs):
        mesh = mesh_of(**self.base.mesh) if self.base.mesh else None
        p = operations.Builder(0, inputs, self.limit, longest=self.longest, mesh=mesh)
        p.observed, p.portable = {}, self.base.oracle == "jax"
        for name, seed in self.steps:
            p.rng = random.Random(seed)
            p.values += p.step(STEPS[name])
        results = [p.values[n] for n in range(len(inputs), len(p.values)) if n not in p.read or n % 5 == 4]
        return p.observed | {"equal": results + p.observed.get("equal", [])}

    def simpler(self):
        """Cases that are a little simpler than this one, the boldest first."""
        without = lambda items, n: items[:n] + items[n + 1 :]
        yield from (self._replace(steps=without(self.steps, n)) for n in reversed(range(len(self.steps))))
        yield from (self._replace(inputs=without(self.inputs, n)) for n in range(len(self.inputs)) if self.inputs[1:])
        for name, default in Settings._field_defaults.items():
            if getattr(self.base, name) != default:
                yield self._replace(base=self.base._replace(**{name: default}))
        if self.symbolic == "batch":
            yield self._replace(symbolic="")
        yield from (self._replace(batch=n) for n in range(self.batch))
        yield from (self._replace(longest=n) for n in range(1, self.longest))
        yield from (self._replace(limit=n) for n in (self.limit // 8, self.limit // 2) if n >= 20)
        for number, (shape, dtype) in enumerate(self.inputs):
            shapes = [without(shape, n) for n in range(len(shape)) if shape[1:]]
            for n, size in enumerate(shape):
                smaller = sorted({2, size // 8, size // 2, size * 3 // 4, size - 1})
                shapes += [(*shape[:n], m, *shape[n + 1 :]) for m in smaller if 0 < m < size]
            for new in [(x, dtype) for x in shapes] + [(shape, "float32")] * (dtype != "float32"):
                yield self._replace(inputs=(*self.inputs[:number], new, *self.inputs[number + 1 :]))


def _settings(rng):
    return Settings(
        target=rng.choice(["host", "512", "avx2", "128"]),
        threads=rng.choice([1, 1, 1, 1, 1, 2, 2, 2, 3, 8]),
        donate=rng.random() < 0.3,
        twice=rng.random() < 0.2,
        x64=rng.random() < 0.6,
        miniature=rng.random() < 0.3,
        fence=rng.choice(["end", "end", "start"]),
        fence_temporaries=rng.random() < 0.4,
        oracle=rng.choices(["jax", "untransformed", ""], [JAX_SHARE, 0.1, 0.9 - JAX_SHARE])[0],
    )


def draw(seed, gpu=False):
    rng = random.Random(seed)
    settings, limit = _settings(rng)._replace(gpu=gpu), rng.choices([20, 300, 5000, _LARGE], [25, 40, 31, 4])[0]
    inputs = [random_programs.random_type(rng, limit) for _ in range(rng.randint(1, 3))]
    names = rng.choices(_WHOLE, k=rng.choices(range(1, 7), [27, 30, 22, 11, 6, 4])[0])
    if rng.random() < 0.35:
        probes = [name for name, probe in PROBES.items() if probe.group.portable or settings.oracle != "jax"]
        names[rng.randint(0, 2) :] = rng.choices(probes, [PROBES[name].group.weight for name in probes])
    elif limit == _LARGE and rng.random() < 0.5:
        # A large array that is read once by a reduction.
        rows = rng.choice([1, 2, 7, 64, 65, 129, 1000, 4099, 40_000])
        inputs = [((rows, rng.randint(140_000, 300_000) // rows), rng.choice(["float32", "float64", "int32"]))]
        names = [
            *rng.choice([[], [], ["transpose"], ["strided"], ["reshape"]]),
            rng.choice(["total", "fold", "contract"]),
        ]
    elif rng.random() < 0.08:
        # A table that is a few tiles long, or a few hundred.
        limit, few = (
            rng.choice([8000, 30_000, 60_000, _LARGE]),
            rng.choices([2, 3, 8, 10, 33, 100], k=rng.randint(1, 2)),
        )
        shape = [*few, max(1, limit // math.prod(few) - rng.choice([0, 0, 1]))]
        inputs = [(tuple(rng.sample(shape, len(shape))), rng.choice(["float32", "float32", "float64", "int32"]))]
        names = ["statistics"] * rng.randint(1, 2)
    mode, more = rng.choices(["", "batch", "symbolic", "axes", "mesh", "eager"], [69, 5, 6, 10, 8, 2])[0], {}
    if mode in ("batch", "symbolic") and limit < _LARGE:
        more = {"batch": rng.choice([1, 2, 3, 5]), "symbolic": "batch" * (mode == "symbolic")}
    elif mode == "axes" and settings.oracle != "jax":
        inputs = [(tuple(max(n, 1) for n in shape[:3]), "float32") for shape, _ in inputs]
        names, more, settings = (
            rng.choices(any_size.NAMES, k=len(names)),
            {"symbolic": "axes"},
            settings._replace(oracle=""),
        )
        limit = max(math.prod(shape) for shape, _ in inputs) + 100
    elif mode == "mesh" and not gpu:
        inputs = [(tuple(rng.choice([2, 4, 6, 8, 12]) for _ in shape[:3]), dtype) for shape, dtype in inputs]
        names.insert(rng.randint(0, len(names)), rng.choice(["constrain", "named_axis"]))
        settings, limit = settings._replace(mesh=rng.choice(_MESHES)), rng.randint(1000, 2000)
    elif mode == "eager":
        settings = settings._replace(eager=True, donate=False)
    if gpu:
        settings = settings._replace(target="host", threads=1, oracle="")
    steps = tuple((name, rng.randrange(10**6)) for name in names)
    return Case(tuple(inputs), steps, limit, base=settings, **more)
