"""Printing what a command found."""

import json
from dataclasses import is_dataclass
from typing import Any

import numpy as np

Figures = dict[str, Any]  # numbers, text, arrays, records or lists of figures; None for one that is not known
MOST_LISTED = 8  # a longer array is summarised, to fit on a line


def as_json(figures: Figures) -> str:
    return json.dumps(figures, default=lambda part: vars(part) if is_dataclass(part) else np.asarray(part).tolist())


def as_text(figures: Figures) -> str:
    return "\n".join(f"{name:<10} {_readable(figure)}" for name, figure in figures.items() if figure is not None)


def as_line(figures: Figures) -> str:
    """Return the figures in one line. A record describes itself, and stands for any figure that it has as a field."""
    records = {name: figure for name, figure in figures.items() if is_dataclass(figure)}
    covered = {*records, *(name for record in records.values() for name in vars(record))}
    others = [
        f"{name} {_readable(figure)}" for name, figure in figures.items() if figure is not None and name not in covered
    ]
    return "; ".join([*map(str, records.values()), *others])


def _readable(figure: Any) -> str:
    if isinstance(figure, list) and all(isinstance(part, dict) for part in figure):
        return " | ".join(map(as_line, figure))
    if is_dataclass(figure):
        return str(figure)
    values = np.ravel(figure)
    if values.size > MOST_LISTED:
        return f"{values.min():.7g} to {values.max():.7g}, mean {values.mean():.7g} (--json lists all {values.size})"
    style = ".7g" if values.dtype.kind == "f" else ""
    return " ".join(format(value, style) for value in values)
