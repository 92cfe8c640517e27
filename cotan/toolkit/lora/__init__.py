"""Low-rank adaptation (Hu et al., 2021) of any model, with no change to the model's code."""

from cotan.toolkit.lora import _operations as _operations
from cotan.toolkit.lora._tuning import XRapTure, XRapTureConfig, merge_parameters
from cotan.toolkit.lora._weight import LoraWeight

__all__ = ["LoraWeight", "XRapTure", "XRapTureConfig", "merge_parameters"]
