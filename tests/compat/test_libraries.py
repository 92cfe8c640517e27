"""Unmodified libraries on the alias: against closed forms by default, and against JAX in the slow tests."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from aliased import ROOT, run_aliased

FAMILY = Path(__file__).parent / "programs" / "equinox_family.py"
TALL = np.random.default_rng(0).normal(size=(7, 4)).astype(np.float32).astype(np.float64)
TIMES = np.linspace(0, 2, 9)


def close(actual, desired, tolerance=1e-4):
    np.testing.assert_allclose(actual, desired, rtol=tolerance, atol=tolerance)


def test_the_equinox_family_agrees_with_closed_forms(tmp_path):
    names = "training_step error_if internal_loops least_squares root_find optimisers adaptive_ode sde".split()
    run_aliased(FAMILY, tmp_path / "ours.npz", *names)
    results = dict(np.load(tmp_path / "ours.npz"))

    assert results["training_step.0"][-1] < results["training_step.0"][0] / 2
    assert results["error_if.0"].tolist() == [False, True] * 3
    close([results[f"internal_loops.{n}"] for n in range(4)], [[1.5**8, 27], [8 * 1.5**7, 27]] * 2)
    close(results["internal_loops.4"], 108)

    close(results["least_squares.0"], np.linalg.pinv(TALL) @ np.arange(7))
    close(results["least_squares.2"], np.linalg.pinv(TALL).sum(0))
    close([results["root_find.0"], results["root_find.1"]], [[2, 3], [1 / 12, 1 / 27]])
    close([results[f"optimisers.{n}"] for n in range(8)], [[2, 0.7], [0, 1]] * 4, 1e-3)

    curves = np.exp(-np.outer([0.5, 2.0], TIMES))
    close([results["adaptive_ode.0"], results["adaptive_ode.1"]], [curves.sum(1), -curves @ TIMES], 1e-3)
    final = np.exp(-1 + 0.3 * results["sde.2"])  # geometric Brownian motion, in Stratonovich's sense
    close([results["sde.0"], results["sde.1"]], [final, final * results["sde.2"]], 2e-3)


@pytest.mark.slow
def test_the_equinox_family_agrees_with_jax(tmp_path):
    run_aliased(FAMILY, tmp_path / "ours.npz")
    subprocess.run([sys.executable, FAMILY, tmp_path / "theirs.npz"], check=True)
    ours, theirs = dict(np.load(tmp_path / "ours.npz")), dict(np.load(tmp_path / "theirs.npz"))
    assert list(ours) == list(theirs)
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=2e-4, atol=2e-4, err_msg=name, strict=True)


@pytest.mark.parametrize(
    ("name", "pattern", "low", "high"),
    [
        ("flax_digits", r"accuracy: (\S+)", 0.97, 1.0),
        ("numpyro_eight_schools", r"means: mu (\S+),", 4.1, 4.7),
        ("diffrax_neural_ode", r"step 300: loss (\S+)", 0.0, 0.02),
    ],
)
def test_the_example_learns(name, pattern, low, high):
    output = run_aliased(ROOT / "examples" / f"{name}.py").stdout
    assert low <= float(re.search(pattern, output)[1]) <= high


def test_blackjax_samples_a_normal_distribution():
    run_aliased(FAMILY.with_name("blackjax_nuts.py"))


def test_orbax_restores_what_it_saved(tmp_path):
    run_aliased(FAMILY.with_name("orbax_checkpoint.py"), tmp_path / "checkpoint")


@pytest.mark.parametrize("library, every", [("optax", 100), ("chex", 40)])
def test_a_sample_of_the_librarys_own_tests(library, every):
    command = [sys.executable, ROOT / "tools" / "suites.py", library, "--every", str(every), "--offset", "3"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert re.search(rf"{library}: \d\d+ passed, 0 failed", done.stdout), done.stdout[-2000:]
