"""Rotations against SciPy."""

import itertools

import numpy as np
import pytest
from matrices import normal
from oracle import assert_close, x64
from scipy.spatial import transform

import cotan
from cotan.scipy.spatial.transform import Rotation, Slerp

SEQUENCES = ["".join(axes) for axes in itertools.product("xyz", repeat=3) if axes[0] != axes[1] != axes[2]]
CASES = [
    lambda R, q: [(r := R.from_quat(q)).as_matrix(), r.as_rotvec(degrees=True), r.as_mrp(), r.magnitude()],
    lambda R, q: [R.from_quat(q).inv().as_quat(canonical=True, scalar_first=True), R.identity(2).as_quat()],
    lambda R, q: [R.from_rotvec(q[..., :3] * scale).as_rotvec() for scale in (0, 1e-4, 2)],
    lambda R, q: [R.from_mrp(q[..., :3]).as_quat(), R.from_matrix(R.from_quat(q).as_matrix()).as_quat()],
    lambda R, q: [(R.from_quat(q) * R.from_quat(q + 1)).apply(q[..., 1:], inverse) for inverse in (False, True)],
    lambda R, q: [R.from_euler("XZ", q[..., :2], degrees=True).as_quat(), R.from_euler("y", 1.0).as_quat()],
    lambda R, q: [R.concatenate([R.from_quat(q), R.identity()]).mean().as_matrix()],
]


@pytest.fixture(autouse=True)
def double_precision():
    with x64():
        yield


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("shape", [(4,), (9, 4)])
def test_conversions(case, shape):
    q = normal(*shape, dtype="f8")
    for ours in case(Rotation, q), cotan.jit(lambda q: case(Rotation, q))(q):
        cotan.tree.map(assert_close, ours, case(transform.Rotation, q))


@pytest.mark.filterwarnings("ignore:Gimbal lock")
@pytest.mark.parametrize("seq", SEQUENCES + [seq.upper() for seq in SEQUENCES])
def test_euler_angles(seq):
    angles = normal(8, 3, dtype="f8")
    angles[:2, 1] = (0, np.pi) if seq[0] == seq[2] else (-np.pi / 2, np.pi / 2)
    ours, theirs = Rotation.from_euler(seq, angles), transform.Rotation.from_euler(seq, angles)
    assert_close(ours.as_quat(), theirs.as_quat())
    assert_close(ours.as_euler(seq), theirs.as_euler(seq), 1e-7)


def test_slerp():
    q, times, at = normal(3, 4, dtype="f8"), np.array([0.0, 1, 3]), np.array([0, 0.3, 1, 2.5, 3])
    ours = cotan.jit(lambda slerp, at: slerp(at))(Slerp.init(times, Rotation.from_quat(q)), at)
    assert_close(ours.as_matrix(), transform.Slerp(times, transform.Rotation.from_quat(q))(at).as_matrix())


def test_derivative_at_the_identity():
    assert_close(cotan.jacrev(lambda v: Rotation.from_rotvec(v).as_rotvec())(np.zeros(3)), np.eye(3))


def test_random_rotations_are_uniform():
    assert np.abs(Rotation.random(cotan.random.key(0), 4000).as_matrix().mean(0)).max() < 0.05


@pytest.mark.parametrize("seq", ["", "xxy", "xYz", "xyzx", "abc"])
def test_bad_sequences(seq):
    with pytest.raises(ValueError, match="Expected up to 3 axes"):
        Rotation.from_euler(seq, np.zeros(len(seq)))
