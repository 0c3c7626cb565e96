import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal, assert_series_equal

import fastnmm as nm
from tests.conftest import sparse


@pytest.mark.parametrize("chunks", [None, {"time": 17}])
def test_labels(rng, chunks):
    z = sparse(rng, 3, 60, 40)
    coords = {"site": ["a", "b", "c"], "time": np.arange(60) * 2.0}
    array = xr.DataArray(z, coords, ("site", "time", "x"), "level", {"unit": "m"})
    array = array.chunk(chunks) if chunks else array
    shuffled, sigma = xr.DataArray([3.0, 1, 2], {"site": ["c", "a", "b"]}), np.reshape([1.0, 2, 3], (3, 1, 1))
    for result, expected in [
        (nm.sure_shrink(array, shuffled, axis="time"), nm.sure_shrink(z, sigma, axis=1)),
        (
            nm.soft_threshold(z=array, threshold=nm.estimate_sigma(array, axis="time").T),
            nm.soft_threshold(z, nm.estimate_sigma(z, axis=1, keepdims=True)),
        ),
        (nm.denoise(array, shuffled, axes=("time", "x"), channel_axis="site"), nm.denoise(z, sigma, channel_axis=0)),
        (nm.fit_denoiser(array, axes="time")(array), nm.denoise(z, axes=1)),
    ]:
        assert (result.chunks is None) == (chunks is None)
        xr.testing.assert_identical(result, array.copy(data=expected))
    threshold, _ = nm.sure_threshold(array, 1, axis="time")
    xr.testing.assert_identical(
        threshold, array.isel(time=0, drop=True).copy(data=nm.sure_threshold(z, 1, axis=1).threshold)
    )
    assert nm.estimate_sigma(array).item() == nm.estimate_sigma(z)
    with pytest.raises(ValueError, match="labels along 'site'"):
        nm.soft_threshold(array, shuffled[:2])
    with pytest.raises(ValueError, match="'depth'"):
        nm.estimate_sigma(array, axis="depth")


def test_a_data_array_opened_lazily_is_not_loaded(rng, tmp_path):
    xr.Dataset({"z": ("t", sparse(rng, 1000))}).to_zarr(
        tmp_path / "z.zarr", encoding={"z": {"chunks": 100}}, consolidated=False
    )
    opened = xr.open_zarr(tmp_path / "z.zarr", chunks=None, consolidated=False).z
    assert isinstance(nm.soft_threshold(opened, 1).data, da.Array)


def test_a_series_is_matched_by_label_and_comes_back_as_one():
    z = pd.Series([1, 5, 9], list("abc"), name="effect")
    z.attrs["unit"] = "m"
    result = nm.soft_threshold(z, pd.Series([8, 4, 0], list("cba")))
    assert_series_equal(result, pd.Series(1.0, z.index, name="effect"))
    assert result.attrs == {"unit": "m"}
    assert type(nm.estimate_sigma(z)) is np.float64


def test_a_parameter_may_have_more_labels_or_some_levels_of_the_data():
    index = pd.MultiIndex.from_product([["x", "y"], [1, 2]], names=["site", "day"])
    z = pd.Series(10.0, index)
    by_site = pd.Series([7, 2, 1], pd.Index(["z", "y", "x"], name="site"))
    assert nm.soft_threshold(z, by_site).tolist() == [9, 9, 8, 8]
    swapped = pd.Series([1, 2, 3, 4], index).swaplevel().sort_index()
    assert nm.soft_threshold(z, swapped).tolist() == [9, 8, 7, 6]
    repeated = pd.Series([5.0, 6, 7], list("aab"))
    assert nm.soft_threshold(repeated, repeated - 1).tolist() == [1, 1, 1]
    assert nm.soft_threshold(repeated, pd.Series({"b": 1, "a": 2})).tolist() == [3, 4, 6]


def test_a_series_lies_along_the_axis_of_a_frame_that_has_its_labels(rng):
    frame = pd.DataFrame(sparse(rng, 40, 3), columns=list("abc"))
    sigma = nm.estimate_sigma(frame, axis="index")
    assert_series_equal(sigma, pd.Series(nm.estimate_sigma(frame.to_numpy(), axis=0), frame.columns))

    kept = nm.estimate_sigma(frame, axis=0, keepdims=True)
    assert_array_equal(frame / kept, frame / sigma)
    assert_frame_equal(nm.soft_threshold(frame, sigma[::-1]), nm.soft_threshold(frame, kept))
    by_row = pd.Series(rng.random(40))
    assert_array_equal(nm.soft_threshold(frame, by_row[::-1]), nm.soft_threshold(frame, by_row.to_numpy()[:, None]))


def test_a_square_frame_needs_names_to_place_a_series():
    frame, threshold = pd.DataFrame(np.full((2, 2), 5.0)), pd.Series([1, 2])
    with pytest.raises(ValueError, match="could lie along the index or along the columns"):
        nm.soft_threshold(frame, threshold)
    named = frame.rename_axis(index="run", columns="gene")
    assert_array_equal(nm.soft_threshold(named, threshold.rename_axis("gene")), [[4, 3], [4, 3]])
    assert_array_equal(nm.soft_threshold(named, (named - [1, 2]).T), [[1, 2], [1, 2]])


def test_pandas_and_xarray_mix():
    array = xr.DataArray([[5.0, 5], [9, 9]], {"site": ["a", "b"], "day": [1, 2]})
    assert_array_equal(nm.soft_threshold(array, pd.Series({"b": 2, "a": 1})), [[4, 4], [7, 7]])
    assert nm.soft_threshold(pd.Series({"b": 9, "a": 9}), array.sel(day=1)).tolist() == [0, 4]


@pytest.mark.parametrize(
    ("threshold", "message"),
    [
        (pd.Series([1, 2, 3]), "lacks 'a'"),
        (pd.Series([1], ["a"]), "lacks 'b'"),
        (pd.Series([1, 2, 3, 4], list("cbaa")), "repeats 'a'"),
        (pd.Series([1, 2, 3], pd.MultiIndex.from_arrays([list("abc"), [0, 0, 0]])), "lacks 'a'"),
        (pd.DataFrame({"t": [1, 2, 3]}, list("abc")), "2 dimensions"),
    ],
)
def test_labels_that_cannot_be_matched_are_refused(threshold, message):
    with pytest.raises(ValueError, match=f"threshold .*{message}"):
        nm.soft_threshold(pd.Series([1.0, 5, 9], list("abc")), threshold)


def test_without_labelled_data_the_arguments_must_agree():
    z, sigma = np.array([1.0, 5, 9]), pd.Series([1.0, 2, 3], list("abc"))
    assert nm.soft_sure(z, sigma, sigma) == nm.soft_sure(z, [1, 2, 3], [1, 2, 3])
    with pytest.raises(ValueError, match="threshold and sigma have different labels"):
        nm.soft_sure(z, sigma[::-1], sigma)
    assert_array_equal(nm.experiment_means([sigma, 3 * sigma]).means, [2, 4, 6])
    with pytest.raises(ValueError, match=r"table\[0\] and table\[1\]"):
        nm.experiment_means([sigma, sigma[::-1]])


@pytest.mark.parametrize(
    ("dtype", "result_dtype"),
    [
        ("Float64", np.float64),
        ("Float32", np.float32),
        ("Int64", np.float64),
        ("UInt8", np.float32),
        ("double[pyarrow]", np.float64),
        ("int16[pyarrow]", np.float32),
        (pd.ArrowDtype(pa.decimal128(22, 2)), np.float64),
        ("Sparse[float64]", np.float64),
        ("category", np.float64),
    ],
)
def test_pandas_own_dtypes_are_numbers_and_na_is_nan(dtype, result_dtype):
    z = pd.Series([3, None, 7]).astype(dtype)
    expected = pd.Series([2, np.nan, 6], dtype=result_dtype)
    assert_series_equal(nm.soft_threshold(z, 1), expected)
    assert_series_equal(nm.soft_threshold(z.dropna(), 1), expected.dropna())
    assert_array_equal(nm.soft_threshold(z.array, 1), expected)
    assert_array_equal(nm.soft_threshold(pd.DataFrame({"z": z, "flag": True}), 1)["z"], expected)


def test_a_column_of_text_is_named():
    with pytest.raises(TypeError, match="column 'name'"):
        nm.soft_threshold(pd.DataFrame({"z": [1.0], "name": ["1"]}), 1)
    with pytest.raises(TypeError, match="z must hold numbers"):
        nm.soft_threshold(pd.Series(["1", None]), 1)


def test_out_is_matched_by_label():
    frame = pd.DataFrame([[2.0, 3, 4], [5, 6, 7]], list("ab"), list("xyz"), float)
    for out in 0 * frame.iloc[::-1, [1, 2, 0]], frame.astype("Float64"):
        assert nm.soft_threshold(frame, 1, out=out) is out
        assert_frame_equal(out.reindex_like(frame).astype(float), frame - 1)

    array = xr.DataArray(frame, dims=("row", "column"))
    for out in 0 * array, 0 * array.T, 0 * array.T[[1, 2, 0]]:
        assert nm.soft_threshold(array, 1, out=out) is out
        assert (out == array - 1).sum() == 6

    z = frame["x"].copy()
    nm.soft_threshold(z, 1, out=z)
    assert z.tolist() == [1, 4]


@pytest.mark.parametrize(
    ("out", "error"),
    [
        (pd.Series(0.0, list("ax")), ValueError),
        (pd.Series(0.0, list("bac")), ValueError),
        (pd.Series(0, list("ab")), TypeError),
        (pd.Series(0, list("ab"), "float32"), TypeError),
        (pd.DataFrame(0.0, list("ab"), ["z"]), ValueError),
    ],
)
def test_an_out_that_is_refused_is_not_written(out, error):
    with pytest.raises(error, match="out "):
        nm.soft_threshold(pd.Series([5.0, 6], list("ab")), 1, out=out)
    assert not out.to_numpy().any()


def test_experiment_means_keeps_the_labels_of_the_quantities():
    table = pd.DataFrame({"a": [1, 3, None], "b": [10, 12, 14]}).convert_dtypes()
    plain = nm.experiment_means([[1, 10], [3, 12], [np.nan, 14]])
    for result in nm.experiment_means(table), nm.experiment_means(table.T, axis="columns"):
        assert_series_equal(result.means, pd.Series(plain.means, table.columns))
        assert_series_equal(result.sigma, pd.Series(plain.sigma, table.columns))
    array = xr.DataArray(table.astype(float), dims=("run", "gene"))
    assert nm.experiment_means(array.T, axis="run").means.sel(gene="b") == 12
