"""Control over what a gradient stores for its backward pass. See also `cotan.checkpoint`."""

from cotan import checkpoint_policies
from cotan._transforms.remat import checkpoint_name, print_saved_residuals
from cotan.checkpoint_policies import Offloadable
from cotan.lax._remat import Recompute, Saveable

__all__ = ["Offloadable", "Recompute", "Saveable", "checkpoint_name", "checkpoint_policies", "print_saved_residuals"]
