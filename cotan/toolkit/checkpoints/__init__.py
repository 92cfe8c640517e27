"""Saving and loading trees of arrays a leaf at a time, as safetensors or as a msgpack stream."""

from cotan.toolkit.checkpoints._files import CheckpointError
from cotan.toolkit.checkpoints._loading import load, read_metadata
from cotan.toolkit.checkpoints._manager import CheckpointManager
from cotan.toolkit.checkpoints._saving import export_torch, save

__all__ = ["CheckpointError", "CheckpointManager", "export_torch", "load", "read_metadata", "save"]
