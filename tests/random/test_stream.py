import hashlib
import platform

import mpmath
import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import fastnmm as nm
from fastnmm._kernels.cpu import stream as kernels
from fastnmm._kernels.cpu.simd.operations import load, store
from fastnmm._kernels.formulas.stream import BLOCK, table_row, tail_probability
from fastnmm._random import streams
from tests.conftest import figures, output_of, python
from tests.random import naive

DIGEST = "b410d19a35a56e7347b4b8b4d448600a835233356cf84b2f544b249b359499e8"


def test_known_answers():
    assert nm.normal(3, rng=0).tolist() == [-1.6551068944410687, 0.6605908827854864, -0.6380075800000279]
    assert nm.normal(rng=1, start=2**50) == 0.02241625501558755
    assert hashlib.sha256(nm.normal(10**6, rng=0)).hexdigest() == DIGEST


@pytest.mark.slow
@pytest.mark.parametrize("features", ["", "+sse4.2,+avx"] if platform.machine() == "x86_64" else [""])
def test_the_same_bits_when_compiled_for_another_cpu(features):
    code = """
        import hashlib, fastnmm as nm
        z = nm.normal(10**6, rng=0)
        print(hashlib.sha256(z).hexdigest(), nm.gaussian_max(1e6, rng=0) == z.max(), nm.soft_sure(z, 1, 1).hex())
    """
    printed = output_of(python(code, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES=features))
    assert printed == f"{DIGEST} True {nm.soft_sure(nm.normal(10**6, rng=0), 1, 1).hex()}"


@numba.njit
def block_of_words(key, block):
    words, state = np.empty(BLOCK, np.uint64), kernels.seed(key, block)
    for at in range(0, BLOCK, 8):
        state, vector = kernels.step(state)
        store(words, at, vector)
    return words


@pytest.mark.parametrize("block", [0, 1, 2**27 + 5, 2**48])
def test_the_stream_is_numpys_sfc64_through_the_normal_quantile(block):
    expected = np.append(naive.block_of_words(5, block), naive.block_of_words(5, block + 1))
    made = np.append(*(block_of_words(streams.new_key(5), each) for each in (block, block + 1)))
    assert_array_equal(made, expected)
    draws = nm.normal(made.size, rng=5, start=block * BLOCK)
    assert_allclose(draws, naive.quantile(expected), rtol=0, atol=1e-12)


@pytest.mark.parametrize("kind", ["PCG64", "PCG64DXSM", "Philox", "SFC64", "MT19937"])
def test_a_key_is_three_whole_words_of_any_generator(kind):
    ours, theirs = (np.random.Generator(getattr(np.random, kind)(1)) for _ in range(2))
    for generator in ours, theirs:
        generator.random(dtype=np.float32)  # which leaves half a word over
    assert_array_equal(streams.new_key(ours), theirs.integers(2**64, size=3, dtype=np.uint64), strict=True)
    assert_array_equal(ours.random(3, np.float32), theirs.random(3, np.float32))


@numba.njit
def both_transforms(words, table):
    out, indices = np.empty(words.size), np.empty_like(words)
    for at in range(0, words.size, 8):
        store(indices, at, table_row(tail_probability(load(words, at, 8))) * table.shape[1])
    kernels.quantiles(words, indices, words.size, 1.0, table, out, 0)
    return out, np.array([kernels.draw(word, table) for word in words])


def test_the_transform_is_accurate_out_to_the_last_word(rng):
    lower = np.concatenate([np.arange(47), 2 ** rng.uniform(0, 63, 200_000), 2 ** rng.uniform(50, 52, 50_000)]).astype(
        np.uint64
    )
    words = np.concatenate([lower, ~lower, np.uint64([2**63 - 1, 2**63])])
    in_vectors, one_by_one = both_transforms(words, streams.quantile_table())
    assert_array_equal(in_vectors, one_by_one)
    assert_array_equal(in_vectors[: lower.size], -in_vectors[lower.size : -2])
    assert_allclose(in_vectors, naive.quantile(words), rtol=0, atol=1e-12)
    with mpmath.workdps(60):
        assert abs(in_vectors[0] - mpmath.sqrt(2) * mpmath.erfinv(mpmath.mpf(2) ** -64 - 1)) < 1e-12


@given(st.integers(0, 40_000), st.integers(0, 20_000), st.integers(0, 2**62))
def test_a_draw_depends_on_its_position_alone(skip, count, start):
    assert_array_equal(nm.normal(count, rng=3, start=start + skip), nm.normal(skip + count, rng=3, start=start)[skip:])


def test_forms_of_the_result():
    z = nm.normal((700, 500), rng=2)
    assert nm.normal(rng=2) == z[0, 0]
    assert isinstance(nm.normal(rng=2), np.float64)
    assert_array_equal(
        nm.normal(z.shape, sigma=0.3, rng=2, dtype=np.float32), (0.3 * z).astype(np.float32), strict=True
    )
    for out in np.empty(z.shape, order="F"), np.empty(z.shape, np.float32):
        assert nm.normal(rng=2, out=out) is out
        assert_array_equal(out, z.astype(out.dtype))
    assert nm.normal((0, 3)).shape == (0, 3)
    assert nm.gaussian_max(5, size=(0, 3)).shape == (0, 3)


def test_a_generator_advances_and_no_seed_is_fresh():
    generator = np.random.default_rng(4)
    assert nm.normal(rng=generator) == nm.normal(rng=4) != nm.normal(rng=generator)
    assert nm.normal() != nm.normal()


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: nm.normal(2.5), "size"),
        (lambda: nm.normal(2, start=-1), "start"),
        (lambda: nm.normal(2, start=2**63), "start"),
        (lambda: nm.normal(2, dtype=int), "dtype"),
        (lambda: nm.normal(2, rng="seed"), "rng"),
        (lambda: nm.normal(2, out=np.empty(3)), "out"),
        (lambda: nm.gaussian_max(0), "n must"),
        (lambda: nm.gaussian_max(np.inf), "n must"),
        (lambda: nm.gaussian_max(5, -1), "sigma"),
        (lambda: nm.max_bound(5, t=0), "t must"),
    ],
)
def test_bad_arguments_are_named(call, name):
    with pytest.raises((TypeError, ValueError), match=name):
        call()


def test_the_same_bits_for_any_workers():
    for call in lambda **k: nm.normal(2e6, **k), lambda **k: nm.gaussian_max(3e7, size=2, **k):
        for workers in 2, 3, 7:
            assert_array_equal(call(rng=8, workers=workers), call(rng=8, workers=1))


def test_draws_are_normal():
    assert stats.kstest(nm.normal(2e6, rng=6), "norm").pvalue > 0.01


def test_neighbouring_lanes_blocks_and_seeds_are_uncorrelated():
    z = nm.normal(2**22, rng=0)
    pairs = [(z[:-lag], z[lag:]) for lag in (1, 2, 7, 8, 9, 16, BLOCK - 1, BLOCK, BLOCK + 1)]
    pairs.append((z, nm.normal(z.size, rng=1)))
    openings = np.array([nm.normal(16, rng=seed) for seed in range(5000)])
    pairs += [(openings[1:], openings[:-1]), (openings[:, 1:], openings[:, :-1])]
    openings = np.array([nm.normal(16, rng=0, start=block * BLOCK) for block in range(5000)])
    pairs.append((openings[1:], openings[:-1]))
    for x, y in pairs:
        for power in 1, 2:
            assert abs(np.corrcoef(x.ravel() ** power, y.ravel() ** power)[0, 1]) < 4 / np.sqrt(x.size)


@pytest.mark.parametrize("n", [1, 2, 9, 1023, 1025, 2**14 - 1, 2**14, 2**14 + 1, 200_003, 20_000_001])
def test_maxima_are_those_of_the_stream(n):
    rows = max(min(4_000_000 // n, 50_000), 2)
    z = nm.normal((rows, n), sigma=0.7, rng=n)
    assert_array_equal(nm.gaussian_max(n, 0.7, size=rows, rng=n), z.max(axis=1))
    assert_array_equal(nm.gaussian_max(n, 0.7, size=rows, rng=n, absolute=True), np.abs(z).max(axis=1))


@pytest.mark.parametrize("n", [3, 1000, 10**6])
def test_maxima_follow_the_exact_law(n):
    assert stats.kstest(nm.gaussian_max(n, size=1500, rng=1), lambda x: np.exp(n * special.log_ndtr(x))).pvalue > 0.01


@pytest.mark.parametrize("row", figures("gaussian_max")["values"], ids=lambda row: str(row["n"]))
@pytest.mark.parametrize("absolute", [False, True])
def test_maxima_have_the_known_means(row, absolute):
    size, known = 10 if row["n"] > 1000 else 100_000, row["max_abs" if absolute else "max"]
    peaks = nm.gaussian_max(row["n"], size=size, absolute=absolute, rng=2)
    assert abs(peaks.mean() - float(known["mean"])) < 4 * np.sqrt(float(known["var"]) / size)
    assert float(known["mean"]) <= nm.max_bound(row["n"], absolute=absolute)


def test_the_bound_is_the_minimum_over_t():
    best = np.sqrt(2 * np.log(200)) / 3
    bounds = nm.max_bound(100, 3, absolute=True, t=[best / 2, best, best * 2])
    assert_allclose(bounds, np.array([1.25, 1, 1.25]) * nm.max_bound(100, 3, absolute=True))


def test_progress_is_shown_only_on_request(capsys):
    quiet = nm.gaussian_max(1e7, rng=0)
    assert not capsys.readouterr().err
    assert nm.gaussian_max(1e7, rng=0, progress=True) == quiet
    assert "draws" in capsys.readouterr().err
