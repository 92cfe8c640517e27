"""A checkpoint names the leaves of an optimiser's state and of LoRA's weights, so those names are a stored format."""

from pathlib import Path

import numpy as np
import pytest

import cotan
from cotan import numpy as jnp
from cotan.toolkit import checkpoints, lora, optimizers


def training_states(steps):
    params = {"kernel": jnp.arange(12.0).reshape(3, 4) / 9, "bias": jnp.ones(4)}
    options = {
        "adamw": {"gradient_accumulation_steps": 2},
        "adafactor": {"min_dim_size_to_factor": 2},
        "lion": {},
        "rmsprop": {"momentum": 0.5},
    }
    states = {"lora": lora.LoraWeight(params["kernel"], jnp.full((1, 4), steps * 1.0), jnp.full((3, 1), steps * 2.0))}
    for rule, given in options.items():
        tx, _ = getattr(optimizers, f"get_{rule}_with_linear_scheduler")(10, **given)
        states[rule] = tx.init(params)
        for _ in range(steps):
            _, states[rule] = tx.update(params, states[rule], params)
    return states


@pytest.mark.parametrize("format", ["safetensors", "msgpack"])
def test_the_first_release_s_training_states_still_load(format):
    """The samples are kept for ever. Never write them again."""
    loaded = checkpoints.load(Path(__file__).with_name(f"training_v1.{format}"), target=training_states(0))
    cotan.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-5), loaded, training_states(3))
