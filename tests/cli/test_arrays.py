"""`.npy` and Zarr, under `shrink` and `denoise`. xarray is the independent reader of gaps and packing."""

import json
import tracemalloc
from pathlib import Path

import numcodecs
import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import fastnmm as nm
from fastnmm._cli import streaming
from fastnmm._cli.commands import shrink
from tests import naive
from tests.cli.samples import PICTURE, denoised, picture, rms
from tests.conftest import sparse

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

ENCODINGS = {
    "nan": {},
    "marked": {"_FillValue": -9999.0},
    "zero": {"_FillValue": 0.0},
    "missing_value": {"missing_value": -999.0, "_FillValue": None},
    "integers": {"dtype": "int16", "_FillValue": -9999},
    "packed": {"dtype": "int16", "_FillValue": -32768, "scale_factor": 0.01, "add_offset": 100.0},
}


def saved_by_xarray(values, encoding, version):
    """Returns the values as xarray reads them back."""
    dataset = xr.Dataset({"t": (("lat", "lon"), values, {"units": "K"})}, {"lat": np.arange(len(values))})
    dataset.to_zarr("data.zarr", zarr_format=version, encoding={"t": {"chunks": (20, 30)} | ENCODINGS[encoding]})
    return xr.open_zarr("data.zarr").t.values


def with_gaps(rng, values):
    values = np.where(rng.random(values.shape) < 0.05, np.nan, values)
    values[:20, :30] = np.nan  # a whole chunk
    return values


def test_shrink(run, rng):
    z = sparse(rng, 5000)
    np.save("z.npy", z)
    threshold, sure = naive.sure_threshold(z, 1)
    assert run("shrink z.npy z.npy --sigma 1") == {
        "sigma": 1,
        "threshold": threshold,
        "sure": pytest.approx(sure),
        "kept": np.sum(np.abs(z) > threshold),
        "size": 5000,
    }
    assert_array_equal(np.load("z.npy"), naive.soft_threshold(z, threshold))


@pytest.mark.parametrize("source", ["z.npy", "z.zarr", "old.zarr", "group.zarr/z"])
@pytest.mark.parametrize("target", ["out.npy", "out.zarr"])
def test_shrink_between_formats(run, rng, source, target):
    z = np.asfortranarray(10 * sparse(rng, 300, 7)).astype(">i2")
    np.save("z.npy", z)
    zarr.create_array("z.zarr", data=z, chunks=(64, 3))
    zarr.create_array("old.zarr", data=z, chunks=(64, 3), zarr_format=2)
    zarr.open_group("group.zarr").create_array("z", data=z)
    sigma = nm.estimate_sigma(z, axis=0, keepdims=True)
    for _ in range(2):  # the second replaces the first
        figures = run(f"shrink {source} {target} --estimate-sigma --axis 0 --workers 2")
    stored = np.load(target) if target == "out.npy" else zarr.open(target)[...]
    assert_array_equal(stored, nm.sure_shrink(z, sigma, axis=0), strict=True)
    assert (figures["sigma"], figures["kept"]) == (sigma[0].tolist(), np.count_nonzero(stored))


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_shrink_leaves_gaps_out_and_keeps_zeros_as_data(run, rng, encoding, version):
    z = saved_by_xarray(with_gaps(rng, 10 * sparse(rng, 40, 60)), encoding, version).astype(float)
    known = ~np.isnan(z)
    scale = ENCODINGS[encoding].get("scale_factor", 1)
    threshold, sure = naive.sure_threshold(z[known], 10)
    expected = np.sign(z) * np.maximum(np.abs(z) - threshold, 0)

    run(f"shrink data.zarr/t out.npy --sigma {10 / scale}")
    figures = run(f"shrink data.zarr/t data.zarr/t --sigma {10 / scale}")
    result = xr.open_zarr("data.zarr").t
    assert_allclose(result.values, expected, rtol=1e-6)
    assert_allclose(np.load("out.npy"), expected, rtol=1e-6)
    assert result.attrs == {"units": "K"}
    assert (figures["threshold"] * scale, figures["sure"] * scale**2) == pytest.approx((threshold, sure))
    assert (figures["kept"], figures["size"]) == (np.count_nonzero(expected[known]), known.sum())


@pytest.mark.parametrize(("block", "longest"), [(10**6, 100), (600, 100), (600, 10)])
def test_shrink_estimates_sigma_between_gaps(run, rng, monkeypatch, block, longest):
    monkeypatch.setattr(streaming, "BLOCK", block)
    monkeypatch.setattr(shrink, "LONGEST_WHOLE_VECTOR", longest)
    z = with_gaps(rng, sparse(rng, 24, 60))
    z[21] = np.nan
    z = saved_by_xarray(z, "marked", 3)
    assert run("shrink data.zarr/t out.npy --estimate-sigma")["sigma"] == nm.estimate_sigma(z[~np.isnan(z)])

    figures = run("shrink data.zarr/t out.npy --estimate-sigma --axis 1")
    result = np.load("out.npy")
    assert_array_equal(np.isnan(result), np.isnan(z))
    for row in np.flatnonzero(~np.isnan(z).all(axis=1)):
        known = z[row, ~np.isnan(z[row])]
        assert figures["sigma"][row] == nm.estimate_sigma(known)
        assert_array_equal(result[row, ~np.isnan(z[row])], nm.sure_shrink(known, figures["sigma"][row]))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
@pytest.mark.parametrize("source", ["npy", "zarr"])
@pytest.mark.parametrize("target", ["npy", "zarr", "tif"])
def test_denoise_between_formats(run, rng, dtype, source, target):
    x = picture(rng, dtype, (5,))
    np.save("x.npy", x)
    zarr.create_array("x.zarr", data=x, chunks=(2, 30, 30))
    assert len(run(f"denoise x.{source} y.{target} --axes 1 2")["sigma"]) == 5
    stored = {"npy": np.load, "zarr": zarr.load, "tif": tifffile.imread}[target](f"y.{target}")
    assert_array_equal(stored, denoised(x, axes=(1, 2)), strict=True)


@pytest.mark.parametrize("dtype", ["?", "u1", ">i2", "i4", "u8", "f2", ">f4", "f8"])
def test_npy_round_trip(run, rng, dtype):
    np.save("x.npy", np.asfortranarray(rng.integers(0, 200, (30, 40)).astype(dtype)))
    run("denoise x.npy y.npy --sigma 0")
    assert Path("y.npy").read_bytes() == Path("x.npy").read_bytes()


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1, 1)])
def test_arrays_with_one_sample_or_none(run, shape):
    np.save("x.npy", np.full(shape, 2.0))
    run("denoise x.npy y.zarr --sigma 0")
    run("denoise y.zarr z.npy --sigma 0")
    assert_array_equal(np.load("z.npy"), np.load("x.npy"), strict=True)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_denoise_what_xarray_wrote(run, rng, encoding, version):
    x = saved_by_xarray(with_gaps(rng, PICTURE + 20 * rng.standard_normal(PICTURE.shape)), encoding, version)
    run("denoise data.zarr/t data.zarr/same --sigma 0")
    run("denoise data.zarr/t data.zarr/floats --sigma 0 --dtype float32")
    run("denoise data.zarr/t same.npy --sigma 0")
    run("denoise data.zarr/t data.zarr/clean --axes lat lon")

    dataset = xr.open_zarr("data.zarr")
    assert_array_equal(dataset.same.values, x, strict=True)
    assert_allclose(dataset.floats.values, x, atol=1e-4)
    assert_array_equal(np.load("same.npy"), x)
    assert_array_equal(np.isnan(dataset.clean.values), np.isnan(x))
    assert rms(dataset.clean.values - PICTURE) < 0.6 * rms(x - PICTURE)
    np.testing.assert_equal(dataset.clean.encoding, dataset.t.encoding)


def test_zarrs_own_fill_value_is_a_gap_that_keeps_its_number(run, rng):
    x = np.nan_to_num(with_gaps(rng, picture(rng, np.float32)), nan=-9999)
    zarr.create_array("x.zarr", data=x, fill_value=-9999)
    run("denoise x.zarr y.npy")
    expected = nm.denoise(np.where(x == -9999, np.nan, x))
    assert_array_equal(np.load("y.npy"), np.nan_to_num(expected, nan=-9999))


def test_data_never_becomes_the_mark_of_a_gap(run, rng):
    x = rng.integers(-40, 40, (64, 64)).astype("i2")
    zarr.create_array("x.zarr", data=x, attributes={"_FillValue": 0})
    run("denoise x.zarr y.zarr --dtype int16")
    assert_array_equal(zarr.load("y.zarr") == 0, x == 0)
    assert np.abs(zarr.load("y.zarr")).mean() < 4
    zarr.open("x.zarr").attrs["_FillValue"] = -9999
    assert "-9999" in run.fails("denoise x.zarr y.zarr --dtype int8")


@pytest.mark.parametrize(
    "options",
    [
        {"shards": (32, 40), "compressors": zarr.codecs.BloscCodec(cname="lz4"), "dimension_names": ("y", "x")},
        {"filters": zarr.codecs.TransposeCodec(order=(1, 0)), "chunk_key_encoding": {"name": "v2"}, "fill_value": 1},
        {"zarr_format": 2, "order": "F", "chunk_key_encoding": {"name": "v2", "separator": "/"}, "fill_value": None},
    ],
)
def test_zarr_keeps_its_layout(run, rng, options):
    x = picture(rng, np.uint16)
    source = zarr.create_array("x.zarr", data=x, chunks=(16, 20), attributes={"unit": "µm"}, **options)
    run("denoise x.zarr y.zarr")
    assert zarr.open("y.zarr").metadata == zarr.open("x.zarr").metadata
    assert rms(zarr.load("y.zarr") - 257 * PICTURE) < 0.6 * rms(x - 257 * PICTURE)

    run("shrink x.zarr z.zarr --sigma 0")
    result = zarr.open("z.zarr")
    assert_array_equal(result[...], x.astype("f4"), strict=True)
    for name in "chunks", "shards", "filters", "compressors", "fill_value", "order":
        assert getattr(result, name) == getattr(source, name)
    assert result.attrs.asdict() == {"unit": "µm"}
    assert result.metadata.encode_chunk_key((1, 2)) == source.metadata.encode_chunk_key((1, 2))


def test_a_result_is_regrouped_into_shards_a_part_at_a_time(run, rng, monkeypatch):
    monkeypatch.setattr(streaming, "PART", 1000)
    x = picture(rng, np.float32)
    zarr.create_array("x.zarr", data=x, chunks=(8, 10), shards=(24, 30))
    run("denoise x.zarr y.zarr")
    assert_array_equal(zarr.load("y.zarr"), nm.denoise(x))


def test_a_filter_for_integers_is_not_applied_to_floats(run, rng):
    x = picture(rng, np.int16)
    zarr.create_array("x.zarr", data=x, zarr_format=2, filters=numcodecs.Delta("i2"))
    run("denoise x.zarr y.zarr --dtype float32")
    assert_array_equal(zarr.load("y.zarr"), nm.denoise(x), strict=True)


@pytest.mark.parametrize("command", ["shrink", "denoise"])
def test_a_damaged_chunk_is_named(run, rng, command):
    zarr.create_array("x.zarr", data=picture(rng, np.float32), chunks=(16, 16))
    Path("x.zarr/c/1/1").write_bytes(b"not a chunk")
    assert "cannot read a chunk of x.zarr" in run.fails(f"{command} x.zarr y.zarr --sigma 1")


@pytest.mark.parametrize("command", ["shrink", "denoise"])
@pytest.mark.parametrize(
    ("shape", "chunks", "limit"),
    [
        ([10**7, 10**7], [1000, 1000], "500,000,000,000"),
        ([10**5, 10**5], [10**5, 10**5], "500,000,000"),
        ([10**5, 10**5], [1, 1], "100,000,000"),
    ],
)
def test_an_absurd_zarr_array_is_refused(run, command, shape, chunks, limit):
    zarr.create_array("x.zarr", shape=(1, 1), dtype="f4", zarr_format=2)
    metadata = Path("x.zarr/.zarray")
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"shape": shape, "chunks": chunks}))
    assert f"the limit is {limit};" in run.fails(f"{command} x.zarr y.zarr --sigma 1")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["y.zarr", "y.tif", "y.npy --dtype float64"])
def test_a_mapped_file_is_never_held_in_memory(run, rng, monkeypatch, target):
    monkeypatch.setattr(streaming, "BLOCK", 1 << 16)
    np.save("small.npy", picture(rng, np.float32))
    run(f"denoise small.npy {target} --sigma 0")
    np.lib.format.open_memmap("x.npy", "w+", "f4", (8192, 4096))[::64] = 1
    tracemalloc.start()
    run(f"denoise x.npy {target} --sigma 0 --workers 1")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < Path("x.npy").stat().st_size / 2


@pytest.mark.parametrize("dtype", ["c8", "c16"])
@pytest.mark.parametrize("source", ["npy", "zarr", "tif"])
@pytest.mark.parametrize("target", ["npy", "zarr", "tif"])
def test_complex_data(run, rng, dtype, source, target):
    x = (picture(rng, np.float64) + 1j * picture(rng, np.float64)[::-1]).astype(dtype)
    np.save("x.npy", x)
    zarr.create_array("x.zarr", data=x, chunks=(30, 30))
    tifffile.imwrite("x.tif", x, compression="zlib")
    run(f"denoise x.{source} y.{target}")
    stored = {"npy": np.load, "zarr": zarr.load, "tif": tifffile.imread}[target](f"y.{target}")
    assert_array_equal(stored, nm.denoise(x), strict=True)


def test_complex_data_is_drawn_but_never_made_real(run, rng):
    np.save("x.npy", picture(rng, np.float32) + 1j * picture(rng, np.float32))
    run("denoise x.npy y.npy --plot plot.png")
    assert (Path("plot.png").is_file(), run.warnings) == (True, "")
    assert "PNG cannot hold complex64" in run.fails("denoise x.npy y.png")
    assert "only one is complex" in run.fails("denoise x.npy y.png --dtype uint8")
