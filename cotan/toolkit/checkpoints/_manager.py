"""A folder that holds a run's latest state, and its milestones."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cotan
from cotan._core.files import FileName, replacing
from cotan._core.source import with_user_line
from cotan.toolkit.checkpoints._leaves import bare_parameters
from cotan.toolkit.checkpoints._loading import load
from cotan.toolkit.checkpoints._saving import save


def _field(state: Any, name: str) -> Any:
    if not (name in state if isinstance(state, Mapping) else hasattr(state, name)):
        raise ValueError(
            with_user_line(f"The state needs a field or key {name!r}, and this {type(state).__name__} has none.")
        )
    return state[name] if isinstance(state, Mapping) else getattr(state, name)


def _parameters(state: Any) -> Any:
    return bare_parameters(_field(state, "params"))


class CheckpointManager:
    """Keeps a whole training state in `streaming_state`, or only its `params` in `streaming_params`."""

    def __init__(
        self, dir: FileName, save_optimizer_state: bool = True, float_dtype: Any = None, format: str = "msgpack"
    ) -> None:
        self.dir = Path(dir)
        self.save_optimizer_state, self.float_dtype, self.format = save_optimizer_state, float_dtype, format

    def path(self, step: int | None = None) -> Path:
        """The latest checkpoint's file, or that of the milestone at `step`."""
        name = "streaming_state" if self.save_optimizer_state else "streaming_params"
        return self.dir / (name if step is None else f"{name}_{step}")

    def save_all(self, state: Any, gather_fns: Any = None, milestone: bool = False) -> None:
        """Replace the latest checkpoint. A milestone is also kept under the state's `step`."""
        kept = self.path(int(_field(state, "step"))) if milestone else None
        if not self.save_optimizer_state:
            state = _parameters(state)
            gather_fns = gather_fns if gather_fns is None or callable(gather_fns) else _parameters(gather_fns)
        save(self.path(), state, gather_fns, self.float_dtype, self.format)
        if kept is not None and cotan.process_index() == 0:
            with open(self.path(), "rb") as latest, replacing(kept) as copy:
                shutil.copyfileobj(latest, copy)

    def load(self, target: Any = None, shard_fns: Any = None, step: int | None = None) -> Any:
        """The latest checkpoint or a milestone: the state, or `{"params": tree}` if only that was saved."""
        return load(self.path(step), target, shard_fns, mode="state" if self.save_optimizer_state else "params")
