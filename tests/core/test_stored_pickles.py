"""A pickle names the private functions that rebuild its objects, so those must stay where they are."""

import pickle
from pathlib import Path

import numpy as np

import cotan
from cotan import numpy as jnp


def test_the_first_release_s_pickle_still_loads():
    """The sample is kept for ever. Never write it again."""
    array, weak, narrow, key, tree, spec, program = pickle.loads(
        Path(__file__).with_name("values_v1.pickle").read_bytes()
    )
    assert isinstance(array, cotan.Array) and array.dtype == "int8" and array.tolist() == [[1, -2]]
    assert weak.weak_type and weak == 2.5 and narrow.dtype == jnp.bfloat16 and narrow.tolist() == [1.5]
    assert key == cotan.random.key(7)
    assert tree == cotan.tree.structure({"a": [0, (0, None)]})
    assert spec == cotan.P("x", None)
    np.testing.assert_allclose(program(1.0)[0], np.sin(1), rtol=1e-6)
