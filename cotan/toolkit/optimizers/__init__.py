"""Optimisers and their learning-rate schedules, with Optax's interface.

Each rule gives a direction `u`, and the update is `-learning_rate * (u + weight_decay * p)`. Statistics are kept in at
least float32. `weight_decay_mask` is a tree of booleans, or a function of the parameters that gives one.
"""

from cotan.toolkit.optimizers import _rules
from cotan.toolkit.optimizers._constructors import constructors as _constructors
from cotan.toolkit.optimizers._rules import apply_updates, get_weight_decay_mask

__all__ = [
    "apply_updates",
    "get_adafactor_with_cosine_scheduler",
    "get_adafactor_with_linear_scheduler",
    "get_adafactor_with_warm_up_cosine_scheduler",
    "get_adafactor_with_warmup_linear_scheduler",
    "get_adamw_with_cosine_scheduler",
    "get_adamw_with_linear_scheduler",
    "get_adamw_with_warm_up_cosine_scheduler",
    "get_adamw_with_warmup_linear_scheduler",
    "get_lion_with_cosine_scheduler",
    "get_lion_with_linear_scheduler",
    "get_lion_with_warm_up_cosine_scheduler",
    "get_lion_with_warmup_linear_scheduler",
    "get_rmsprop_with_cosine_scheduler",
    "get_rmsprop_with_linear_scheduler",
    "get_rmsprop_with_warm_up_cosine_scheduler",
    "get_rmsprop_with_warmup_linear_scheduler",
    "get_weight_decay_mask",
]

(
    get_adamw_with_linear_scheduler,
    get_adamw_with_cosine_scheduler,
    get_adamw_with_warmup_linear_scheduler,
    get_adamw_with_warm_up_cosine_scheduler,
) = _constructors(_rules.adamw)
(
    get_adafactor_with_linear_scheduler,
    get_adafactor_with_cosine_scheduler,
    get_adafactor_with_warmup_linear_scheduler,
    get_adafactor_with_warm_up_cosine_scheduler,
) = _constructors(_rules.adafactor)
(
    get_lion_with_linear_scheduler,
    get_lion_with_cosine_scheduler,
    get_lion_with_warmup_linear_scheduler,
    get_lion_with_warm_up_cosine_scheduler,
) = _constructors(_rules.lion)
(
    get_rmsprop_with_linear_scheduler,
    get_rmsprop_with_cosine_scheduler,
    get_rmsprop_with_warmup_linear_scheduler,
    get_rmsprop_with_warm_up_cosine_scheduler,
) = _constructors(_rules.rmsprop)
