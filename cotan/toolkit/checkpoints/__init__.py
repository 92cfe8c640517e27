"""Saving and loading trees of arrays a leaf at a time, as safetensors or as a msgpack stream."""

from cotan.toolkit.checkpoints._files import CheckpointError
from cotan.toolkit.checkpoints._manager import CheckpointManager
from cotan.toolkit.checkpoints._trees import export_torch, load, read_metadata, save

__all__ = ["CheckpointError", "CheckpointManager", "export_torch", "load", "read_metadata", "save"]
