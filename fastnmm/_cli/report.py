"""Printing what a command found."""

import dataclasses
import json
from typing import Any

import numpy as np

Figures = dict[str, Any]  # numbers, text, arrays, records or lists of figures; None for one that is not known
MOST_LISTED = 8  # a longer array is summarised, to fit on a line


def as_json(figures: Figures) -> str:
    return json.dumps(figures, default=_plain)


def _plain(figure: Any) -> Any:
    return vars(figure) if dataclasses.is_dataclass(figure) else np.asarray(figure).tolist()


def as_text(figures: Figures) -> str:
    return "\n".join(f"{name:<10} {_readable(figure)}" for name, figure in figures.items() if figure is not None)


def as_line(figures: Figures) -> str:
    """Return the figures in one line. A record describes itself, and stands for any figure that it has as a field."""
    records = {name: figure for name, figure in figures.items() if dataclasses.is_dataclass(figure)}
    covered = {*records, *(name for record in records.values() for name in vars(record))}
    others = [
        f"{name} {_readable(figure)}" for name, figure in figures.items() if figure is not None and name not in covered
    ]
    return "; ".join([*map(str, records.values()), *others])


def _readable(figure: Any) -> str:
    if isinstance(figure, list) and all(isinstance(part, dict) for part in figure):
        return " | ".join(map(as_line, figure))
    if dataclasses.is_dataclass(figure):
        return str(figure)
    values = np.ravel(figure)
    if values.size > MOST_LISTED:
        return f"{values.min():.7g} to {values.max():.7g}, mean {values.mean():.7g} (--json lists all {values.size})"
    style = ".7g" if values.dtype.kind == "f" else ""
    return " ".join(format(value, style) for value in values)
