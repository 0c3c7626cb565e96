"""The figures that a command prints."""

import json
from typing import Any

import numpy as np

Figures = dict[str, Any]  # numbers, text, arrays or lists of figures, by name; None for a figure that is not known
MOST_LISTED = 8  # a longer array is summarised, to fit on a line


def as_json(figures: Figures) -> str:
    return json.dumps(figures, default=lambda figure: np.asarray(figure).tolist())


def as_text(figures: Figures) -> str:
    return "\n".join(f"{name:<10} {_readable(figure)}" for name, figure in figures.items() if figure is not None)


def as_line(figures: Figures) -> str:
    return "; ".join(f"{name} {_readable(figure)}" for name, figure in figures.items() if figure is not None)


def _readable(figure: Any) -> str:
    if isinstance(figure, list) and all(isinstance(part, dict) for part in figure):
        return " | ".join(map(as_line, figure))
    values = np.ravel(figure)
    if values.size > MOST_LISTED:
        return f"{values.min():.7g} to {values.max():.7g}, mean {values.mean():.7g} (--json lists all {values.size})"
    style = ".7g" if values.dtype.kind == "f" else ""
    return " ".join(format(value, style) for value in values)
