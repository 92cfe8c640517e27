"""Batches from any dataset that has a length and integer indexing."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from cotan import random, threefry_partitionable
from cotan._core.source import with_user_line

__all__ = ["DataLoader", "collate", "get_dataloader"]

_STATE_VERSION = 1


def _stacked(name: str, values: Sequence[Any], max_length: int) -> np.ndarray:
    arrays = [np.asarray(value) for value in values]
    if all(x.ndim == 0 for x in arrays):
        return np.stack(arrays)
    arrays = [x[..., -max_length:] if x.ndim else x for x in arrays]
    lengths = sorted({x.shape[-1:] for x in arrays})
    if len(lengths) > 1:
        raise ValueError(
            with_user_line(
                f"In one batch, {name} has lengths from {lengths[0]} to {lengths[-1]}. "
                "Pad the examples, lower max_length, or pass a collate_fn."
            )
        )
    return np.concatenate([x.reshape(int(np.prod(x.shape[:-1])), x.shape[-1]) for x in arrays])


def collate(examples: Sequence[Any], max_length: int = 4096) -> Any:
    """Each field's last `max_length` entries, stacked to `[-1, length]` in NumPy. Scalar fields become vectors.

    An example is a dict of fields, a tuple of fields, or one field.
    """
    if max_length < 1:
        raise ValueError(with_user_line(f"max_length must be at least 1, got {max_length}."))
    first = examples[0]
    if isinstance(first, Mapping):
        if odd := {key for example in examples for key in example.keys() ^ first.keys()}:
            raise ValueError(with_user_line(f"Only some examples of a batch have the fields {sorted(map(str, odd))}."))
        return {key: _stacked(f"field {key!r}", [example[key] for example in examples], max_length) for key in first}
    if isinstance(first, tuple):
        return tuple(_stacked(f"field {n}", values, max_length) for n, values in enumerate(zip(*examples, strict=True)))
    return _stacked("the data", examples, max_length)


class DataLoader:
    """The batches of a dataset. Each `for` loop over it is one epoch, and `len` is the number of batches in one.

    Which examples batch number `n` holds depends only on `n` and the seed, so a run can resume from its step alone.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        shuffle: bool = True,
        drop_last: bool = True,
        collate_fn: Callable[[list[Any]], Any] = collate,
        seed: int = 0,
    ) -> None:
        is_columns = isinstance(dataset, Mapping) and len(dataset) > 0 and 0 not in dataset
        if is_columns or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            way_out = "[dict(zip(data, row)) for row in zip(*data.values())]" if is_columns else "list(data)"
            raise TypeError(
                with_user_line(
                    f"A dataset needs a length, and an example at each integer index. This {type(dataset).__name__} "
                    f"does not have those: pass {way_out}."
                )
            )
        if batch_size < 1:
            raise ValueError(with_user_line(f"batch_size must be at least 1, got {batch_size}."))
        self.dataset, self.batch_size, self.collate_fn = dataset, batch_size, collate_fn
        self.shuffle, self.drop_last, self.seed = shuffle, drop_last, seed
        if len(self) == 0:
            raise ValueError(
                with_user_line(
                    f"A dataset of {len(dataset)} examples fills no batch of {batch_size}. "
                    "Add examples, lower batch_size, or pass drop_last=False."
                )
            )
        self.step = 0
        self._is_resuming = False
        self._orders: dict[int, np.ndarray] = {}

    def __len__(self) -> int:
        whole, rest = divmod(len(self.dataset), self.batch_size)
        return whole + (rest > 0 and not self.drop_last)

    def _order(self, epoch: int) -> Any:
        if not self.shuffle:
            return range(len(self.dataset))
        if epoch not in self._orders:
            with threefry_partitionable(True):  # a stored position must mean the same under any options
                key = random.fold_in(random.key(self.seed, impl="threefry2x32"), epoch)
                self._orders = {epoch: np.asarray(random.permutation(key, len(self.dataset)))}
        return self._orders[epoch]

    def batch(self, step: int) -> Any:
        """Batch number `step`, counted from 0 across epochs."""
        epoch, position = divmod(int(step), len(self))
        chosen = self._order(epoch)[position * self.batch_size : (position + 1) * self.batch_size]
        return self.collate_fn([self.dataset[int(index)] for index in chosen])

    def __iter__(self) -> Iterator[Any]:
        epoch_start = self.step - self.step % len(self)
        first = self.step if self._is_resuming else epoch_start  # an epoch that was abandoned starts again
        self._is_resuming = False
        for step in range(first, epoch_start + len(self)):
            batch = self.batch(step)
            self.step = step + 1
            yield batch

    def state_dict(self) -> dict[str, int]:
        """How many batches the loops have had, and the settings that decide their contents. It fits in a checkpoint."""
        settings = {name: int(getattr(self, name)) for name in ("batch_size", "shuffle", "drop_last", "seed", "step")}
        return {"version": _STATE_VERSION, "examples": len(self.dataset), **settings}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next loop finish the epoch that `state` was taken in."""
        if state.get("version", 0) > _STATE_VERSION:
            message = f"The loader's state has version {state['version']}, but this Cotan reads only {_STATE_VERSION}."
            raise ValueError(with_user_line(f"{message} Upgrade Cotan."))
        for name, own in self.state_dict().items():
            if name != "step" and state.get(name) != own:
                raise ValueError(
                    with_user_line(
                        f"The loader was saved with {name}={state.get(name)}, but this one has {name}={own}."
                    )
                )
        self.step, self._is_resuming = int(state["step"]), True


def get_dataloader(
    dataset: Any,
    batch_size: int,
    num_epochs: int = 1,
    max_steps: int | None = None,
    max_length: int = 4096,
    shuffle: bool = True,
    drop_last: bool = True,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    seed: int = 0,
) -> tuple[DataLoader, int]:
    """A loader, and the number of steps to train for: `max_steps`, or else the batches in `num_epochs`."""
    if num_epochs < 0 or (max_steps or 0) < 0:
        raise ValueError(with_user_line(f"num_epochs and max_steps cannot be negative, got {num_epochs}, {max_steps}."))
    collate_fn = collate_fn or (lambda examples: collate(examples, max_length))
    loader = DataLoader(dataset, batch_size, shuffle, drop_last, collate_fn, seed)
    return loader, max_steps or num_epochs * len(loader)
