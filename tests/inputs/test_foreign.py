"""Other libraries' arrays: their masks, nulls, dates and units are never dropped in silence."""

import datetime
import sys
from decimal import Decimal

import astropy.units as u
import dask.array as da
import numpy as np
import pandas as pd
import pint
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from astropy.nddata import CCDData
from astropy.table import Column, MaskedColumn
from astropy.utils.masked import Masked
from numpy.testing import assert_array_equal

import fastnmm as nm

Z = np.array([4.0, -9999, 0.5, -3])
HIDDEN = Z == -9999
ENCODED = pa.chunked_array([pa.array([4.0, None]).dictionary_encode(), pa.array([None, 1.0]).dictionary_encode()])
DECIMALS = [Decimal(4), None, None, Decimal(1)]
DATES = [datetime.date(2020, 1, day) for day in range(1, 5)]
PINT = pint.UnitRegistry()


def each(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


@each(
    {
        "Arrow, encoded": ENCODED,
        "Arrow, encoded table": pa.table({"z": ENCODED}),
        "Arrow, encoded in pandas": pd.Series(pd.arrays.ArrowExtensionArray(ENCODED)),
        "Arrow, encoded in a frame": pd.DataFrame({"z": pd.arrays.ArrowExtensionArray(ENCODED)}),
        "Arrow, encoded in a list": [ENCODED],
        "Arrow, integers": pa.array([4, None, None, 1]),
        "Arrow, decimals": pa.array(DECIMALS),
        "Polars, integers": pl.Series([4, None, None, 1]),
        "Polars, decimals": pl.DataFrame({"z": DECIMALS}),
    }
)
def test_nulls_are_nan(case):
    assert_array_equal(np.ravel(nm.soft_threshold(case, 1)), [3, np.nan, np.nan, 0])


@pytest.mark.parametrize("column", [pa.array, pl.Series])
def test_booleans_may_have_nulls(column):
    assert_array_equal(nm.soft_threshold(column([True, None, False]), 0), [1, np.nan, 0])


@pytest.mark.parametrize("table", [pl.DataFrame, pa.table, pa.record_batch, pd.DataFrame])
def test_dates_are_not_numbers(table):
    with pytest.raises(TypeError, match="its column 'day' holds"):
        nm.sure_shrink(table({"z": Z, "day": DATES}), 1)
    with pytest.raises(TypeError, match="z must hold numbers"):
        nm.sure_shrink(table({"day": DATES})["day"], 1)


def test_dates_in_a_polars_struct_are_not_numbers():
    with pytest.raises(TypeError, match="its column 'day' holds"):
        nm.sure_shrink(pl.DataFrame({"z": Z, "day": DATES}).to_struct(), 1)


@each(
    {
        "Masked": Masked(Z, HIDDEN),
        "Masked quantity": Masked(Z * u.m, HIDDEN),
        "column": MaskedColumn(Z, mask=HIDDEN, unit="m"),
        "CCDData": CCDData(Z, mask=HIDDEN, unit="adu"),
        "Pint": PINT.Quantity(np.ma.masked_array(Z, HIDDEN), "m"),
        "in a list": [Masked(Z, HIDDEN)],
        "in Dask": da.from_array(Z).map_blocks(Masked, HIDDEN, meta=Masked(Z[:0])),
    }
)
def test_masked_values_are_never_used(case):
    with pytest.raises(ValueError, match="z has masked entries"):
        nm.soft_sure(case, 1, 1)
    assert_array_equal(np.ravel(nm.posterior_mean(case, 1)), nm.posterior_mean(np.where(HIDDEN, np.nan, Z), 1))


@each(
    {
        "astropy": lambda values, unit: values * u.Unit(unit),
        "column": lambda values, unit: Column(np.broadcast_to(values, Z.shape), unit=unit),
        "Pint": PINT.Quantity,
    }
)
def test_a_call_may_have_only_the_unit_of_its_data(case):
    expected = nm.sure_shrink(Z, 1)
    assert_array_equal(nm.sure_shrink(case(Z, "m"), case(1, "m")), expected)
    assert_array_equal(nm.sure_shrink(case(Z, "m"), 1), expected)
    assert_array_equal(nm.sure_shrink(Z, case(1, "")), expected)
    for z in case(Z, "m"), Z:
        with pytest.raises(TypeError, match="sigma is in units of c"):
            nm.sure_shrink(z, case(100, "cm"))
    with pytest.raises(TypeError, match="z is in units of m"):
        nm.sure_shrink([case(Z, "m"), case(Z, "cm")], 1)


def test_units_are_refused_where_there_is_no_data_to_compare_with():
    fit = nm.basis_regression(np.arange(20.0), np.arange(20.0) % 3)
    with pytest.raises(TypeError, match="x is in units of min"):
        fit.predict([1, 2] * u.min)
    with pytest.raises(TypeError, match="sigma is in units of %"):
        nm.max_bound(10, 5 * u.percent)


def test_out_keeps_no_stale_mask_or_unit():
    with pytest.raises(TypeError, match="out must be a plain"):
        nm.soft_threshold(Z, 1, out=Masked(Z.copy(), HIDDEN))
    with pytest.raises(TypeError, match="out must be in the data's units"):
        nm.soft_threshold(Z * u.m, 1, out=Z * u.cm)


def test_a_lazy_data_array_is_loaded_without_dask(tmp_path, monkeypatch):
    xr.Dataset({"z": ("t", Z)}).to_zarr(tmp_path / "z.zarr", consolidated=False)
    lazy = xr.open_zarr(tmp_path / "z.zarr", chunks=None, consolidated=False).z
    monkeypatch.setitem(sys.modules, "dask", None)
    assert_array_equal(nm.soft_threshold(lazy, 1).data, nm.soft_threshold(Z, 1), strict=True)
