"""Reading covariates: their names, their order, and the levels of those that are categories."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastnmm._engine.operands import Operand
from fastnmm._inputs import checks, foreign
from fastnmm._inputs.labels import Labels, elementwise, labels_of
from fastnmm._types import Array

MOST_COLUMNS = 1000  # numeric covariates and levels, in all
MISSING = "(missing)"


@dataclass(frozen=True)
class Category:
    """The values of a covariate that is a category even if they are numbers."""

    values: Array


def by_name(covariates: Any, name: str, labels: Labels | None) -> Any:
    """Return labelled covariates by name, in the data's order. Several lie along an axis that the data lacks."""
    kind = foreign.kind_of(covariates)
    if kind == "polars.DataFrame":
        covariates = _named(covariates.columns, covariates.get_columns())
    elif kind in ("pyarrow.Table", "pyarrow.RecordBatch"):
        covariates = _named(covariates.column_names, covariates.columns)
    elif foreign.is_labelled(covariates):
        own = labels_of(covariates)
        if own.goes_by_name and labels is not None and labels.goes_by_name:
            extra = [dimension for dimension in own.names if dimension not in labels.names]
        else:
            extra = [own.names[-1]] if own.ndim == 1 + (1 if labels is None else labels.ndim) else []

        if len(extra) != 1:
            title = covariates.name if own.ndim == 1 or own.goes_by_name else None
            covariates = {"covariate" if title is None else title: covariates}
        elif own.goes_by_name:
            parts = (covariates.isel({extra[0]: at}, drop=True) for at in range(covariates.sizes[extra[0]]))
            covariates = _named(covariates[extra[0]].values.tolist(), parts)
        else:
            covariates = _named(covariates.columns, (column for _, column in covariates.items()))

    if isinstance(covariates, Mapping):
        return {title: _in_order(values, name, labels) for title, values in covariates.items()}
    return _in_order(covariates, name, labels)


def _named(titles: Sequence[Any], columns: Iterable[Any]) -> dict[Any, Any]:
    if len(set(titles)) < len(titles):
        raise ValueError(f"covariates has a name more than once, among {list(titles)}")
    return dict(zip(titles, columns, strict=True))


def _in_order(given: Any, name: str, labels: Labels | None) -> Any:
    """Return plain values in the data's order. Those of pandas', Polars' or Arrow's categorical types are marked."""
    if isinstance(given, Category):
        return given
    values = elementwise(given, name, labels)
    type_name = str(getattr(given, "dtype", getattr(given, "type", ""))).lower()
    return Category(values) if type_name.startswith(("categor", "dictionary", "enum")) else values


def _level_name(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, str):
        return value
    if str(value) in ("None", "nan", "<NA>", "NaT"):
        return MISSING
    return str(value).removesuffix(".0")  # whole numbers become floats beside a null


def _coded(values: Array) -> tuple[Array, list[str]]:
    """Return the number of each element's level, and the levels' names in an order that is not the data's."""
    if values.dtype.kind in "biuf":
        distinct, codes = np.unique(values, return_inverse=True)
        return codes.reshape(values.shape), list(map(_level_name, distinct))
    seen: dict[object, int] = {}
    codes = np.fromiter((seen.setdefault(value, len(seen)) for value in values.flat), np.int32, values.size)
    names = list(map(_level_name, seen))
    numbers = {name: number for number, name in enumerate(sorted(set(names)))}
    return np.array([numbers[name] for name in names], np.int32)[codes].reshape(values.shape), list(numbers)


def _numbers_and_levels(given: Any) -> tuple[checks.Data, list[str]]:
    """Return a covariate's numbers, and the names of the levels that they stand for if it is a category."""
    if isinstance(given, Category):
        return _coded(np.asarray(given.values))
    if isinstance(given, list | tuple | np.ndarray):
        given = foreign.as_numpy(given, "covariates")
        if given.dtype.kind in "USTO" and any(isinstance(value, str | bytes) for value in given.flat):
            text, mask = checks.split_mask(given, "covariates")
            return _coded(text if mask is None else np.where(mask, np.array(None), text))
    return checks.masked_as_nan(given, "covariates"), []


def checked_covariates(covariates: Any, z: checks.Data) -> tuple[dict[str, Operand], dict[str, list[str]]]:
    """Return each covariate's numbers, and the names of its levels, of which a numeric one has none."""
    if covariates is None:
        return {}, {}
    covariates = by_name(covariates, "covariates", None)  # `public` does not look into a dict
    if not isinstance(covariates, Mapping):
        array = np.asanyarray(covariates) if isinstance(covariates, list | tuple) else covariates
        if isinstance(array, Category) or np.ndim(array) <= z.ndim:
            covariates = {"covariate": array}
        elif np.ndim(array) == z.ndim + 1:
            array = checks.data(array, "covariates") if checks.is_chunked(array) else array
            covariates = {f"covariate {at}": array[..., at] for at in range(array.shape[-1])}
        else:
            raise ValueError(
                f"covariates has shape {array.shape} and the data {z.shape}: it must have a value, or a row of values, "
                "for each element"
            )

    checked, levels = {}, {}
    columns = 0
    for title, given in covariates.items():
        values, names = _numbers_and_levels(given)
        if values.ndim != z.ndim or any(own not in (1, full) for own, full in zip(values.shape, z.shape, strict=True)):
            raise ValueError(
                f"covariates must have a value for each element, but {title!r} has shape {values.shape} "
                f"and the data {z.shape}"
            )
        columns += len(names) or 1
        if columns > MOST_COLUMNS:
            cause = f"{title!r} is a category with {len(names):,} levels" if names else f"{title!r} is one too many"
            raise ValueError(f"covariates may have {MOST_COLUMNS:,} numeric columns and levels in all, and {cause}")
        checked[str(title)] = checks.unchecked_parameter(values, "covariates", z)
        levels[str(title)] = names
    return checked, levels
