"""The default denoiser gives the CPU's samples on a GPU, to a thousandth of sigma."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastnmm as nm
from fastnmm import _cli
from fastnmm._denoise.methods import cosines, giving_back, surelet
from fastnmm._engine.tiles import device
from fastnmm._kernels import CPU, GPU
from fastnmm._kernels.cpu.team import ALONE
from fastnmm._kernels.formulas.boxes import Estimate
from tests.denoise.noise.simulated import blurred_noise
from tests.gpu import simulated_cupy
from tests.gpu.conftest import only_real, only_simulated, size

SIDE = size(18, 1500)
FEW_LEVELS = size({"levels": 1}, {})  # the simulator takes a millisecond for each place of each level


def scene(rng, *shape, dtype=np.float32):
    """Blocks with unit noise."""
    truth = 10.0 * (sum(np.indices(shape) // 7) % 2)
    return (truth + rng.standard_normal(shape)).astype(dtype)


def assert_agree(cp, x, sigma=1, **options):
    theirs = nm.denoise(x, sigma, **options)
    ours = nm.denoise(cp.asarray(x), cp.asarray(sigma) if np.ndim(sigma) else sigma, **options)
    assert ours.dtype == theirs.dtype
    assert_allclose(ours.get(), theirs, rtol=0, atol=1e-3)
    assert np.nanstd(theirs - x) > 0.2


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16])
def test_images(cp, rng, dtype):
    assert_agree(cp, scene(rng, SIDE, SIDE, dtype=dtype), **size({"levels": 2}, {}))


def test_signals_in_a_strided_batch(cp, rng):
    assert_agree(cp, scene(rng, 2 * SIDE, 3), axes=0, **FEW_LEVELS)


def test_a_volume(cp, rng):
    assert_agree(cp, scene(rng, *size((5, 5, 6), (70, 80, 200))), **FEW_LEVELS)


@pytest.mark.parametrize(
    ("shape", "wavelet", "levels"),
    [
        ((2, 2, 16), "haar", 2),
        ((40,), None, 3),
        ((4, 16), "db2", 2),
        pytest.param((2, 2, 16), "db2", 1, marks=only_real),
    ],
    ids=["axes that drop out", "two wavelets", "a longer wavelet", "three passes"],
)
def test_other_transforms_with_uneven_noise(cp, rng, shape, wavelet, levels):
    sigma = 0.8 + 0.4 * rng.random(size(shape, [length * 20 for length in shape]))
    x = scene(rng, *sigma.shape)
    assert_agree(cp, x, sigma, axes=tuple(range(x.ndim)), wavelet=wavelet, levels=levels)


@pytest.mark.parametrize(
    ("shape", "block"), [((1, 1, 150), (1, 1, 99)), ((1, 12, 21), (1, 9, 16)), ((5, 6, 9), (4, 6, 7))]
)
@pytest.mark.parametrize("varies", [False, True])
def test_giving_back(cp, rng, shape, block, varies):
    variance = rng.uniform(0.5, 2, (3, *shape)) if varies else None
    removed = rng.standard_normal((3, *shape))
    removed[:, :2, :3, 2:5] += 6
    removed[:, -1, -1, -2:] -= 9
    removed[0, 0, 0, 6] = 30
    levels = rng.uniform(1, 1.2, (3, 8, 8, 8)) * np.reshape([1, 0, 1], (3, 1, 1, 1))
    inner = shape[0], shape[1], shape[2] - 2
    blocks = giving_back._blocks(shape, (0, 0, 1), inner, giving_back.BlockGrid(block, 1))
    theirs, ours = np.zeros((3, *inner)), cp.zeros((3, *inner))
    values, unit = rng.standard_normal((3, *np.add(shape, 2))), np.array([1, 2, 0.25])
    CPU.wavelet.give_back(removed, variance, levels, blocks, Estimate(values, (2, 0, 1), unit, theirs), ALONE)
    estimate = Estimate(cp.asarray(values), (2, 0, 1), unit, ours)
    GPU.wavelet.give_back(
        cp.asarray(removed), cp.asarray(variance) if varies else None, levels, blocks, estimate, ALONE
    )
    plain = (values[:, 2:, :-2, 2:-2] - removed[..., 1:-1]) * unit.reshape(3, 1, 1, 1)
    assert_allclose(theirs[1], plain[1])  # its levels are 0
    assert_allclose(ours.get(), theirs, rtol=0, atol=1e-9)
    assert np.sum((theirs - plain) ** 2) > 30**2


def test_little_memory_cuts_the_work_and_changes_nothing(cp, rng, monkeypatch):
    x = scene(rng, 2, SIDE // 3, SIDE)
    monkeypatch.setattr(GPU.wavelet, "MOST_MEMORY", size(7000, 10**7))
    assert_agree(cp, x, channel_axis=0, **FEW_LEVELS)


def test_a_batch_along_two_axes(cp, rng):
    x = scene(rng, 2, 2 * SIDE, 3)
    assert_agree(cp, x, axes=1, **FEW_LEVELS)
    ours = nm.denoise(x, 1, axes=1, device="cuda", **FEW_LEVELS)
    assert_allclose(ours, nm.denoise(x, 1, axes=1, **FEW_LEVELS), rtol=0, atol=1e-3)


@pytest.mark.parametrize("has_map", [False, True])
def test_float32_values_below_the_normal_range(cp, rng, has_map, monkeypatch):
    monkeypatch.setattr(simulated_cupy, "flushes_subnormals", True)
    x = scene(rng, 3 * SIDE) * np.float32(1e-39)
    sigma = np.float32(1e-39) * (np.ones_like(x) if has_map else 1)
    theirs = nm.denoise(x, sigma, **FEW_LEVELS)
    assert_allclose(nm.denoise(cp.asarray(x), sigma, **FEW_LEVELS).get(), theirs, rtol=0, atol=1e-42)
    assert np.std(theirs.astype(float) - x) > 2e-40


@pytest.mark.parametrize("dtype", [">f4", ">f8"])
def test_big_endian_arrays_pass_through(cp, rng, dtype):
    x = scene(rng, 3 * SIDE).astype(">f4")
    out = np.empty(x.shape, dtype)
    nm.denoise(x, 1, out=out, device="cuda", **FEW_LEVELS)
    assert_allclose(out, nm.denoise(x, 1, **FEW_LEVELS), rtol=0, atol=1e-3)


def test_colours(cp, rng):
    x = scene(rng, SIDE, SIDE)[..., None] + rng.standard_normal((SIDE, SIDE, 3)).astype(np.float32)
    x[3, 4, 1] = np.nan
    assert_agree(cp, x, channel_axis=-1, **FEW_LEVELS)


def test_complex_data(cp, rng):
    assert_agree(cp, scene(rng, SIDE, SIDE) + 1j * scene(rng, SIDE, SIDE), **FEW_LEVELS)


def test_gaps_patches_and_spikes(cp, rng):
    x = scene(rng, SIDE, SIDE)
    x[2:4, 5:8] = np.nan
    x[10:16, 9:15] = 3
    x[7, 2] = 1e5
    assert_agree(cp, x, **FEW_LEVELS)


def test_a_map_of_sigmas(cp, rng):
    sigma = 0.5 + rng.random((SIDE, SIDE))
    sigma[0, :3] = 0, np.inf, np.nan
    assert_agree(cp, scene(rng, SIDE, SIDE), sigma, **FEW_LEVELS)


def test_counts(cp, rng, monkeypatch):
    x = rng.poisson(np.maximum(scene(rng, SIDE, SIDE).round(-1), 0.3)).astype(np.float32)
    denoiser = nm.fit_denoiser(x, noise="poisson", **FEW_LEVELS)
    with pytest.raises(ValueError, match="negative"):
        denoiser(cp.asarray(-x))

    # Thousands of boxes are given back here, and rounding decides between two that are equally clear. It moves as many
    # samples between float32 and float64 on one CPU. All the other steps agree in every sample.
    assert np.mean(np.abs(denoiser(cp.asarray(x)).get() - denoiser(x)) > 1e-3) < 1e-3
    monkeypatch.setattr(giving_back, "_levels", lambda noise, block: np.zeros((1, 1, 1, 1)))
    assert_agree(cp, x, None, noise="poisson", **FEW_LEVELS)


def test_correlated_noise_that_follows_brightness(cp, rng):
    truth = np.linspace(0, 100, 320)[:, None, None] * np.ones((320, 2))
    x = np.float32(truth + (1 + truth / 20) * blurred_noise(rng, truth.shape, (1, 1, 0)))
    denoiser = nm.fit_denoiser(x, channel_axis=2, noise="correlated", **FEW_LEVELS)
    assert denoiser._pipeline.fitted.preparation.noise.local.bends.any()
    part = x[:: size(30, 1), : size(10, 320)]
    assert_allclose(denoiser(cp.asarray(part)).get(), denoiser(part), rtol=0, atol=1e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("hop", size([8], cosines.HOPS))
def test_cosines(cp, rng, hop, dtype):
    n = size(50, 200_000)
    hum = (5 + 3 * np.sin(np.arange(n) / 3) + rng.standard_normal((2, 1, 1, n))).astype(dtype)
    variance = rng.uniform(0.5, 2, hum.shape).astype(dtype)
    rows = surelet.GateInput(hum, np.s_[0:1, 0:1, 3:n], np.array([1, 0.8]), np.zeros(2), variance, origin=2)
    fit = np.full(2, 5.0), hop, rng.uniform(0.5, 2, (2, hop + 1)), rng.random((2, cosines.BANDS, 3)) / 3
    theirs, ours = np.zeros_like(hum[..., 3:]), cp.zeros((2, 1, 1, n - 3), dtype)
    cosines.add_removed(rows, *fit, theirs)
    cosines.add_removed(rows._replace(values=cp.asarray(hum), local_variance=cp.asarray(variance)), *fit, ours)
    assert_allclose(ours.get(), theirs, atol=1e4 * np.finfo(dtype).eps)
    assert theirs.std() > 0.2


def test_a_file_passes_through_in_pieces(cp, rng, tmp_path, monkeypatch):
    monkeypatch.setattr(device, "PASSED_AT_ONCE", size(1, 10**6))
    monkeypatch.setitem(surelet.TILE, 2, size((1, 9, 18), surelet.TILE[2]))
    np.save(tmp_path / "x.npy", scene(rng, SIDE, SIDE))
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    out = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", np.float32, x.shape)
    denoiser = nm.fit_denoiser(x, 1, **FEW_LEVELS)
    assert denoiser(x, out=out, device="cuda") is out
    assert_allclose(out, denoiser(x), atol=1e-3)
    assert_allclose(denoiser(cp.asarray(x)).get(), out, atol=1e-3)


def test_masked_and_chunked_data_come_back_so(cp, rng):
    da = pytest.importorskip("dask.array")
    x = scene(rng, 3 * SIDE)
    masked = np.ma.masked_array(x, np.arange(x.size) == 5)
    ours = nm.denoise(masked, 1, device="cuda", **FEW_LEVELS)
    assert_array_equal(ours.mask, masked.mask)
    assert_allclose(ours.data, nm.denoise(masked, 1, **FEW_LEVELS).data, atol=1e-3)
    lazy = nm.denoise(da.from_array(x), 1, device="cuda", **FEW_LEVELS)
    assert_allclose(lazy.compute(), nm.denoise(x, 1, **FEW_LEVELS), atol=1e-3)


def test_other_methods_go_by_way_of_the_host(cp, rng):
    x = scene(rng, 32, 32)
    assert_array_equal(nm.denoise(cp.asarray(x), 1, method="sure").get(), nm.denoise(x, 1, method="sure"))
    with pytest.raises(ValueError, match="only the default method runs on a GPU"):
        nm.denoise(x, 1, method="sure", device="cuda")


def test_an_empty_array(cp):
    assert isinstance(nm.denoise(cp.zeros((0, 5))), cp.ndarray)


def test_the_command(cp, rng, tmp_path):
    np.save(tmp_path / "x.npy", scene(rng, size(20, 10**6)))
    for name in "cuda", "cpu":
        files = str(tmp_path / "x.npy"), str(tmp_path / f"{name}.npy")
        assert not _cli.main(["denoise", *files, "--sigma", "1", "--device", name])
    assert_allclose(np.load(tmp_path / "cuda.npy"), np.load(tmp_path / "cpu.npy"), atol=1e-3)


def fitted_on(rng, ndim, tone=0):
    shape = {1: (200_000,), 2: (512, 512), 3: (32, 32, 64)}[ndim]
    return nm.fit_denoiser(scene(rng, *shape) + tone * np.sin(np.arange(shape[-1], dtype="f4") / 3), 1)


@only_simulated
@pytest.mark.parametrize(
    ("shape", "ndim", "launches", "library_calls"),
    [((4096, 4096), 2, 30, 12), ((64, 512, 512), 2, 30, 12), ((256, 256, 256), 3, 30, 12), ((2**24,), 1, 180, 40)],
)
def test_the_traffic_of_a_fitted_denoiser(traffic, rng, shape, ndim, launches, library_calls):
    denoiser = fitted_on(rng, ndim)
    counts = traffic(lambda: denoiser(traffic.cp.zeros(shape, np.float32)))
    assert 0 < counts.launches <= launches
    assert counts.reads <= 2
    assert counts.bytes_read + counts.bytes_sent < 10**6
    assert counts.library_calls <= library_calls


@only_simulated
def test_cosines_take_a_long_signal_in_a_few_pieces(traffic, rng):
    denoiser = fitted_on(rng, 1, tone=3)
    assert denoiser._pipeline.fitted.method.gates.cosine_mixes.any()
    short, long = (traffic(lambda n=n: denoiser(traffic.cp.zeros(n, np.float32))) for n in (2**18, 2**21))
    assert long.library_calls == short.library_calls


@only_simulated
@pytest.mark.parametrize(("shape", "most_bytes"), [((4096, 4096), 4 * 10**6), ((16, 128, 128), 2 * 10**6)])
def test_a_fit_reads_its_sample_in_one_copy(traffic, rng, shape, most_bytes):
    x = traffic.cp.asarray(rng.standard_normal(shape, np.float32))
    counts = traffic(lambda: nm.fit_denoiser(x, 1, axes=(-2, -1)))
    assert 0 < counts.reads <= 2  # a few signals of a batch are looked at first
    assert counts.bytes_read < most_bytes


@only_simulated
@pytest.mark.parametrize("shape", [(4096, 4096), (1024, 128, 128)])
def test_data_on_the_host_passes_through_once(traffic, rng, shape):
    denoiser = fitted_on(rng, 2)
    x = np.zeros(shape, np.float32)
    counts = traffic(lambda: denoiser(x, device="cuda", workers=1))
    pieces = x.nbytes // device.PASSED_AT_ONCE
    assert x.nbytes <= counts.bytes_sent < 1.2 * x.nbytes  # pieces have halos
    assert x.nbytes <= counts.bytes_read < 1.001 * x.nbytes
    assert counts.reads == 2 * pieces
    assert counts.launches <= 15 * pieces


@only_simulated
@pytest.mark.parametrize(("free", "most"), [(80 * 10**9, 2 * 10**9), (10**9, 25 * 10**7)])
def test_the_workspace_keeps_to_the_limit_of_memory(traffic, rng, monkeypatch, free, most):
    denoiser = fitted_on(rng, 2)
    monkeypatch.setattr(traffic.cp, "free_bytes", free)
    sizes = []
    x = traffic.cp.zeros((4096, 8192), np.float32)
    traffic(lambda: denoiser(x), read=lambda work, _, __, values, *rest: sizes.append(work.nbytes + 9 * values.nbytes))
    assert most / 4 < max(sizes) <= most


@only_simulated
def test_counts_are_kept_from_being_negative_in_all_tiles_at_once(traffic, rng):
    denoiser = nm.fit_denoiser(rng.poisson(np.maximum(scene(rng, 512, 512).round(-1), 0.3)), noise="poisson")

    def give_back(removed, variance, levels, blocks, estimate, tables):
        estimate.out[...] = 1
        estimate.out[..., ::64, ::64] = -(10**3)

    def multiply(stack, factors, out):
        out[...] = stack * factors[0]

    small, large = (
        traffic(lambda n=n: denoiser(traffic.cp.ones((n, n), np.float32)), _give_back=give_back, _multiply=multiply)
        for n in (512, 1024)
    )
    assert 3 < small.reads == large.reads
