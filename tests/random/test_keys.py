import contextlib
import copy
import pickle

import jax
import numpy as np
import pytest
from oracle import assert_same, check, check_error, lookup, x64

import cotan
from cotan import random
from cotan.lax._threefry import encrypt_counters, threefry2x32_p, threefry_p

IMPLS = ["threefry2x32", "rbg", "unsafe_rbg"]


@contextlib.contextmanager
def both(option, value):
    with getattr(jax, option)(value), getattr(cotan, option)(value):
        yield


@pytest.mark.parametrize(
    ("words", "expected"),
    [  # The known-answer vectors of the Random123 library.
        ((0, 0, 0, 0), (0x6B200159, 0x99BA4EFE)),
        ((0xFFFFFFFF,) * 4, (0x1CB996FC, 0xBB002BE7)),
        ((0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_threefry_known_answers(words, expected):
    for cipher in (threefry2x32_p.bind, cotan.jit(threefry2x32_p.bind)):
        assert tuple(map(int, cipher(*np.uint32(words)))) == expected


@pytest.mark.parametrize("seed", range(4))
def test_the_three_arithmetics_of_threefry_agree(seed):
    rng = np.random.default_rng(seed)
    (k0, k1), count = rng.integers(1 << 32, size=2, dtype=np.uint32), int(rng.integers(1, 100))
    operands = (k0, k1, np.uint32(0), np.arange(count, dtype=np.uint32))
    words = encrypt_counters(int(k0) | int(k1) << 32, 0, count)
    for cipher in (threefry_p.bind, threefry_p.expand):
        np.testing.assert_array_equal(
            cipher(*map(cotan.numpy.asarray, operands), output="xor"), words[:, 0] ^ words[:, 1]
        )


@pytest.mark.parametrize("wide", [False, True])
def test_seeds(wide):
    seeds = [0, 42, -1, 2**31, 2**40 + 5, -(2**62), True, np.uint32(2**32 - 1), np.int8(-3), np.uint64(2**63 + 7)]
    with x64(wide):
        check(lambda lib: [lib.random.key(seed) for seed in seeds], jit=False)
        check(lambda lib, seed: (lib.random.key(seed), lib.random.PRNGKey(seed)), np.int32(-7))


def derived(lib, key):
    r = lib.random
    splits = [r.split(key), r.split(key, (2, 3)), r.split(key, 0), r.split(key, 131)]
    draws = [r.bits(key, shape, dtype) for shape, dtype in [((), "uint32"), ((3, 5), "uint8"), ((7,), "uint16")]]
    return splits, draws, r.fold_in(key, 2**32 - 1), r.clone(key), r.bits(key, (3, 67)), r.bits(key, (0, 2))


@pytest.mark.parametrize("impl", IMPLS)
def test_split_fold_in_and_bits(impl):
    check(lambda lib, seed: derived(lib, lib.random.key(seed, impl=impl)), np.int32(5))


def test_raw_keys():
    check(derived, np.uint32([3, 2**31 + 9]))
    with both("default_prng_impl", "rbg"):
        check(lambda lib: lib.random.bits(lib.random.split(lib.random.PRNGKey(1))[1], (3,)))


def test_the_unpartitioned_stream():
    with both("threefry_partitionable", False), x64():
        check(derived, np.uint32([3, 9]))


@pytest.mark.parametrize("impl", IMPLS[:2])
def test_wide_bits(impl):
    with x64():
        check(lambda lib: [lib.random.bits(lib.random.key(2**40, impl=impl), (n,)) for n in (3, 130)])


def test_a_large_eager_draw():
    check(lambda lib: lib.random.bits(lib.random.key(1), (300, 257)), jit=False)


@pytest.mark.parametrize("impl", IMPLS)
def test_vmap(impl):
    def batched(lib, seeds):
        r, vmap = lib.random, lib.vmap
        keys = vmap(vmap(lambda seed: r.key(seed, impl=impl)))(seeds)
        return (
            vmap(r.split, out_axes=1)(keys[0]),
            vmap(vmap(lambda key: r.bits(key, (2,))), in_axes=1)(keys),
            vmap(r.fold_in, (None, 0))(keys[0, 0], seeds[1]),
            vmap(vmap(r.fold_in, (0, None)), (None, 0))(keys[0], seeds[:, 0]),
        )

    check(batched, np.arange(6, dtype=np.int32).reshape(2, 3))


@pytest.mark.parametrize("impl", IMPLS[:2])
def test_arrays_of_keys_move_like_any_others(impl):
    def moved(lib, words):
        jnp, keys = lib.numpy, lib.random.wrap_key_data(words, impl=impl)
        picked = jnp.where(jnp.array([True, False, True]), keys[0], keys[1])
        looped = lib.lax.scan(lambda key, _: tuple(lib.random.split(key)), keys[0, 0], length=2)
        gathered = keys.reshape(6)[jnp.array([5, 0])]
        return keys.T, jnp.stack([keys[1], picked]), keys.at[0, 1].set(keys[1, 2]), keys[0] == picked, looped, gathered

    words = np.random.default_rng(0).integers(1 << 32, size=(2, 3, 2 if impl == IMPLS[0] else 4), dtype=np.uint32)
    words[1, 2] = 0x7FF00001  # as a float64, a signalling NaN
    check(moved, words)


@pytest.mark.parametrize("impl", IMPLS)
def test_keys_print_pickle_and_describe_themselves(impl):
    keys, expected = (lib.random.split(lib.random.key(3, impl=impl)) for lib in (cotan, jax))
    assert repr(keys) == repr(expected)
    assert random.key_impl(keys) == impl and keys.dtype == random.key_dtype(impl)
    assert cotan.dtypes.issubdtype(keys.dtype, cotan.dtypes.prng_key)
    for twin in (pickle.loads(pickle.dumps(keys)), copy.deepcopy(keys)):
        assert twin.dtype is keys.dtype
        assert_same(twin, expected)


def test_a_key_has_no_gradient():
    def noisy(x, key):
        return (x * random.normal(key, (3,))).sum()

    key = random.key(0)
    np.testing.assert_allclose(cotan.jit(cotan.grad(noisy))(1.0, key), random.normal(key, (3,)).sum(), rtol=1e-6)


@pytest.mark.parametrize("algorithm", ["RNG_DEFAULT", "RNG_THREE_FRY", "RNG_PHILOX"])
def test_rng_bit_generator(algorithm):
    def draws(lib, state):
        cases = [((), "uint32"), ((3, 4), "uint32"), ((3, 5), "uint32"), ((5,), "uint64"), ((3, 2), "uint8")]
        chosen = getattr(lib.lax.RandomAlgorithm, algorithm)
        return [lib.lax.rng_bit_generator(state, shape, dtype, chosen) for shape, dtype in cases]

    with x64():
        check(draws, np.uint32([1, 2, 2**32 - 2, 2**32 - 1]))
        check(draws, np.uint64([2**50 + 1, 7]), jit=False)


def test_extend_random():
    def custom(lib, words):
        extend = lookup(lib, "extend.random")
        impl = extend.define_prng_impl(
            key_shape=(3,),
            seed=lambda seed: lib.numpy.full(3, seed, "uint32"),
            split=lambda key, shape: key + lib.numpy.arange(np.prod(shape), dtype="uint32").reshape(*shape, 1),
            random_bits=lambda key, width, shape: lib.numpy.full(shape, key.sum(), f"uint{width}"),
            fold_in=lambda key, data: key * data,
        )
        key = lib.random.fold_in(lib.random.split(lib.random.key(5, impl=impl), 3)[2], 4)
        seeded = extend.seed_with_impl(extend.rbg_prng_impl, 3), extend.random_seed(words, extend.threefry_prng_impl)
        raw = extend.threefry_2x32(words[:2], words), extend.threefry_prng_impl.split(words[:2], (2,))
        return key, lib.random.bits(key, (2,)), seeded, raw

    check(custom, np.uint32([1, 2, 3]))


@pytest.mark.parametrize(
    "call",
    [
        lambda r: r.key(1.5),
        lambda r: r.key(np.arange(2)),
        lambda r: r.key(r.key(0)),
        lambda r: r.key(2**64),
        lambda r: r.key(0, impl="mersenne"),
        lambda r: r.key(0, impl="rbg", dtype="rbg"),
        lambda r: r.split(0),
        lambda r: r.split(r.split(r.key(0))),
        lambda r: r.split(np.int32([0, 1])),
        lambda r: r.fold_in(r.key(0), np.arange(2)),
        lambda r: r.fold_in(r.key(0), -1),
        lambda r: r.wrap_key_data(np.uint32([1, 2, 3])),
        lambda r: r.normal(r.split(r.PRNGKey(0))),
        lambda r: r.key(0) + 1,
        lambda r: np.asarray(r.key(0)),
    ],
)
def test_errors(call):
    check_error(lambda lib: call(lib.random))


def test_raw_keys_can_be_forbidden():
    with cotan.legacy_prng_key("error"), pytest.raises(ValueError, match="raw uint32 key"):
        random.uniform(random.PRNGKey(0))
    with cotan.enable_custom_prng(True):
        assert random.PRNGKey(0).dtype == random.key_dtype()
