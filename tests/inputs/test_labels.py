import dask.array as da
import numpy as np
import pytest
import xarray as xr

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
