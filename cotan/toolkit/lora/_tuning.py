"""Choosing which parameters to adapt, and a model and an optimiser that leave the rest alone."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import cotan
from cotan import lax, random, tree_util
from cotan import numpy as jnp
from cotan._core.source import with_user_line
from cotan.toolkit.implicit import materialize_nested, use_implicit_args
from cotan.toolkit.implicit._array import is_implicit, map_arrays
from cotan.toolkit.lora._weight import LoraWeight
from cotan.toolkit.optimizers._rules import GradientTransformation

FROZEN, FULL = 0, -1


@dataclasses.dataclass
class XRapTureConfig:
    """What to train. A parameter is named by any key on its path, or by a run of keys joined with "/".

    Those in `fully_fine_tune_parameters` are trained whole. Other matrices in `lora_fine_tune_parameters` get factors
    of rank `lora_dim`, in `dtype`. Other vectors and scalars are trained if `tune_vectors`. The rest are frozen.
    """

    lora_dim: int
    fully_fine_tune_parameters: Sequence[str] | None = None
    lora_fine_tune_parameters: Sequence[str] | None = None
    tune_vectors: bool = False
    dtype: Any = jnp.float32

    def __post_init__(self) -> None:
        if operator.index(self.lora_dim) < 1:
            raise ValueError(with_user_line(f"lora_dim must be at least 1, but got {self.lora_dim}."))


class XRapTureModule(NamedTuple):
    """What `apply_lora` gives. `lora_specs` has, for each parameter, -1 (trained whole), 0 (frozen) or the rank."""

    lora_module: Any
    lora_parameters: Any
    lora_specs: Any
    lora_tx: Any
    lora_opt_state: Any


def _names(names: Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else [str(name) for name in names or ()]


def _is_float(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.inexact)


def _trained(specs: Any, tree: Any) -> Any:
    """The parameters, or their gradients, with None for all that is frozen."""
    return tree_util.tree_map(lambda n, x: None if n == FROZEN else x if n == FULL else x._with(w=None), specs, tree)


def _no_change(x: Any) -> Any:
    # Adding -0.0 changes no bit of any float.
    if not hasattr(x, "dtype"):
        return None
    return jnp.full(x.shape, -0.0, x.dtype) if _is_float(x) else jnp.zeros(x.shape, bool)


def _freezing(tx: Any, specs: Any) -> GradientTransformation:
    """`tx` on the trained parameters alone: it keeps no state for the others, and neither decays nor counts them."""

    def joined(spec: int, update: Any, gradient: Any) -> Any:
        if spec == FROZEN:
            return tree_util.tree_map(_no_change, gradient)
        return update if spec == FULL else update._with(w=tree_util.tree_map(_no_change, gradient.w))

    def update(g: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        params = None if params is None else _trained(specs, params)
        updates, state = tx.update(_trained(specs, g), state, params, **extra)
        return tree_util.tree_map(joined, specs, updates, g), state

    return GradientTransformation(lambda params: tx.init(_trained(specs, params)), update)


class _AdaptedModel:
    """A model, and each of its methods, taking `LoraWeight`s. No gradient flows to a frozen parameter."""

    def __init__(self, model: Any, specs: Any) -> None:
        self._model = model
        self._specs, self._tree = tree_util.tree_flatten(specs)

    def _is_parameters(self, x: Any) -> bool:
        leaves, tree = tree_util.tree_flatten(x, is_implicit)
        same = tree == self._tree and all(isinstance(x, LoraWeight) for x, n in zip(leaves, self._specs) if n > 0)
        return same and any(n > 0 for n in self._specs)  # without a factor, an input could look the same

    def _frozen(self, argument: Any) -> Any:
        def freeze(x: Any) -> Any:
            if not self._is_parameters(x):
                return x
            pairs = zip(self._tree.flatten_up_to(x), self._specs)
            return self._tree.unflatten([lax.stop_gradient(p) if n == FROZEN and _is_float(p) else p for p, n in pairs])

        if not any(map(is_implicit, tree_util.tree_leaves(argument, is_implicit))):
            return argument
        return tree_util.tree_map(freeze, argument, is_leaf=lambda x: is_implicit(x) or self._is_parameters(x))

    def _call(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        return use_implicit_args(method)(*map(self._frozen, args), **{k: self._frozen(x) for k, x in kwargs.items()})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(getattr(self._model, "apply", self._model), *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self._model, name)
        return functools.partial(self._call, found) if callable(found) else found


def merge_parameters(lora_parameters: Any) -> Any:
    """Plain parameters, with each `LoraWeight` added up. The ones given are left as they are."""
    return map_arrays(lambda x: materialize_nested(x) if isinstance(x, LoraWeight) else x, lora_parameters)


class XRapTure:
    """Applies LoRA to models as its `XRapTureConfig` says."""

    merge_parameters = staticmethod(merge_parameters)

    def __init__(self, config: XRapTureConfig) -> None:
        self.config = config

    def _specs(self, params: Any) -> Any:
        config = self.config
        full, adapted = _names(config.fully_fine_tune_parameters), _names(config.lora_fine_tune_parameters)
        leaves, tree = tree_util.tree_flatten_with_path(params, is_implicit)
        paths = [tree_util.keystr(path, simple=True, separator="/") for path, _ in leaves]

        def named(path: str, names: list[str]) -> bool:
            return any(f"/{name}/" in f"/{path}/" or f".{name}." in f".{path}." for name in names)

        def spec(path: str, x: Any) -> int:
            if not _is_float(x):
                return FROZEN
            if named(path, full) or (x.ndim < 2 and config.tune_vectors):
                return FULL
            return config.lora_dim if x.ndim >= 2 and named(path, adapted) else FROZEN

        specs = [spec(path, x) for path, (_, x) in zip(paths, leaves)]
        if (full or adapted) and not any(named(path, full + adapted) for path in paths):
            raise ValueError(
                with_user_line(
                    f"No parameter is named by any of {full + adapted}. A name must be a whole key on a "
                    f"parameter's path, and the paths start with {paths[:4]}."
                )
            )
        return tree.unflatten(specs)

    def apply_lora(
        self, module: Any, params: Any, tx: Any = None, *, rng: Any = None, stddev: float = 0.01, alpha: float = 1.0
    ) -> XRapTureModule:
        """Adapt a function, or an object such as a Flax module, whose arguments include `params`.

        The adapted model starts out equal to the given one: `b` is zero, and `a` is normal with deviation `stddev`.
        Calling it calls the object's `apply` if it has one. `tx` is an optimiser with `init` and `update`.
        """
        specs, dtype = self._specs(params), cotan.dtypes.canonicalize_dtype(self.config.dtype)
        count = len(tree_util.tree_leaves(specs))
        keys = iter(random.split(random.key(0) if rng is None else rng, count))

        def adapted(rank: int, w: Any) -> Any:
            key = next(keys)
            if rank <= 0:
                return w
            a = stddev * random.normal(key, (rank, w.shape[-1]), dtype)
            return LoraWeight(w, a, jnp.zeros((*w.shape[:-1], rank), dtype), alpha)

        params = tree_util.tree_map(adapted, specs, params)
        tx = None if tx is None else _freezing(tx, specs)
        return XRapTureModule(_AdaptedModel(module, specs), params, specs, tx, None if tx is None else tx.init(params))
