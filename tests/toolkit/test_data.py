"""Batches against slices of the dataset."""

import numpy as np
import pytest

import cotan
from cotan.toolkit import checkpoints, data

TOKENS = np.arange(110).reshape(11, 10)
DATASET = [{"tokens": row.tolist(), "mask": row[None] % 2, "label": number} for number, row in enumerate(TOKENS)]


def labels(batches):
    return [batch["label"].tolist() for batch in batches]


@pytest.mark.parametrize(("drop_last", "count"), [(True, 2), (False, 3)])
def test_batches_are_slices_with_each_fields_last_entries(drop_last, count):
    loader, steps = data.get_dataloader(DATASET, 4, 5, max_length=6, shuffle=False, drop_last=drop_last)
    assert (len(loader), steps, len(list(loader))) == (count, 5 * count, count)
    for number, batch in enumerate(loader):
        np.testing.assert_array_equal(batch["tokens"], TOKENS[4 * number : 4 * number + 4, -6:])
        np.testing.assert_array_equal(batch["mask"], batch["tokens"] % 2)
    assert data.get_dataloader(DATASET, 4, 5, max_steps=7)[1] == 7


def test_other_kinds_of_example_and_collation():
    np.testing.assert_array_equal(data.get_dataloader(TOKENS, 3, shuffle=False)[0].batch(1), TOKENS[3:6])
    rows, numbers = data.collate(list(zip(TOKENS, range(11))), 2)
    assert rows.tolist() == TOKENS[:, -2:].tolist() and numbers.tolist() == list(range(11))
    assert list(data.get_dataloader("abcde", 2, shuffle=False, collate_fn="".join)[0]) == ["ab", "cd"]


def test_each_epoch_is_a_new_permutation_that_the_seed_decides():
    loader, same, other = (data.get_dataloader(DATASET, 4, drop_last=False, seed=seed)[0] for seed in (1, 1, 2))
    first, second = labels(loader), labels(loader)
    assert sorted(sum(first, [])) == sorted(sum(second, [])) == list(range(11))
    next(iter(same))  # a look at one batch loses nothing
    assert first == labels(same) and first != second and first != labels(other)
    assert labels(map(other.batch, range(3))) != labels(map(loader.batch, range(3))) == first


@pytest.mark.parametrize("taken", [1, 3, 5])
def test_a_loader_resumes_from_a_checkpoint(taken, tmp_path):
    loader, resumed = (data.get_dataloader(DATASET, 2, seed=3)[0] for _ in range(2))
    seen = [batch for _, batch in zip(range(taken), loader)]
    checkpoints.save(tmp_path / "loader", loader.state_dict())
    resumed.load_state_dict(checkpoints.load(tmp_path / "loader"))
    found = labels([*seen, *resumed, *resumed])
    assert found == labels(map(loader.batch, range(len(found)))) and len(found) >= 10


@pytest.mark.parametrize(
    ("generator", "partitionable"), [("threefry2x32", True), ("threefry2x32", False), ("rbg", True)]
)
def test_the_first_version_of_the_state_still_resumes(generator, partitionable):
    loader = data.DataLoader(range(6), 2, collate_fn=list, seed=3)
    loader.load_state_dict(
        {"version": 1, "examples": 6, "batch_size": 2, "shuffle": 1, "drop_last": 1, "seed": 3, "step": 4}
    )
    with cotan.default_prng_impl(generator), cotan.threefry_partitionable(partitionable):
        assert list(loader) == [[0, 1], [3, 5]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: data.get_dataloader(DATASET, 12), "11 examples fills no batch of 12"),
        (lambda: data.get_dataloader(DATASET, 2, -1), "cannot be negative"),
        (lambda: data.DataLoader(DATASET, 2).load_state_dict({"version": 2}), "version 2.*Upgrade Cotan"),
        (lambda: data.collate([{"x": [1, 2]}, {"x": [1]}]), "field 'x' has lengths"),
        (lambda: data.collate([{"x": 1}, {"x": 1, "y": 2}]), r"fields \['y'\]"),
        (lambda: data.DataLoader(DATASET, 2).load_state_dict(data.DataLoader(DATASET, 3).state_dict()), "batch_size=3"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(("dataset", "way_out"), [(iter(DATASET), r"list\(data\)"), ({"x": [1], "y": [2]}, "zip")])
def test_what_has_no_examples_by_index_is_refused_at_once(dataset, way_out):
    with pytest.raises(TypeError, match=way_out):
        data.get_dataloader(dataset, 1)
