"""What a command shows: its figures as text or JSON, and the pictures that `--plot` draws."""

import contextlib
import json
import os
from collections.abc import Iterable
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fastnmm import Posterior, plot
from fastnmm._cli.drafts import replacing
from fastnmm._cli.errors import require
from fastnmm._denoise.layout import Layout
from fastnmm._engine.tiles import Sliceable
from fastnmm._types import Array

Report = dict[str, object]  # numbers, text, arrays, records or lists of reports; None for a figure that is not known
MOST_LISTED = 8  # a longer array or list is summarised, to fit on a line

SHOWN = {1: 100_000, 2: 1024}  # samples along each axis, from the middle, by the number of axes


def as_json(figures: Report) -> str:
    return json.dumps(figures, default=lambda part: vars(part) if is_dataclass(part) else np.asarray(part).tolist())


def as_text(figures: Report) -> str:
    return "\n".join(f"{name:<10} {_readable(figure)}" for name, figure in figures.items() if figure is not None)


def as_line(figures: Report) -> str:
    """Return the figures in one line. A record describes itself, and stands for any figure that it has as a field."""
    records = {name: figure for name, figure in figures.items() if is_dataclass(figure)}
    covered = {*records, *(name for record in records.values() for name in vars(record))}
    others = [
        f"{name} {_readable(figure)}" for name, figure in figures.items() if figure is not None and name not in covered
    ]
    return "; ".join([*map(str, records.values()), *others])


def _readable(figure: object) -> str:
    if isinstance(figure, list) and all(isinstance(part, dict) for part in figure):
        rest = f" | ... (--json lists all {len(figure)})" if len(figure) > MOST_LISTED else ""
        return " | ".join(map(as_line, figure[:MOST_LISTED])) + rest
    if is_dataclass(figure):
        return str(figure)
    values = np.asarray(figure).ravel()
    if values.size > MOST_LISTED:
        return f"{values.min():.7g} to {values.max():.7g}, mean {values.mean():.7g} (--json lists all {values.size})"
    style = ".7g" if values.dtype.kind == "f" else ""
    return " ".join(format(value, style) for value in values)


def plot_draft(picture: Path | None, others: Iterable[Path | None]) -> contextlib.AbstractContextManager[Path | None]:
    """Return a draft for any `--plot`, unless it would take the place of one of a command's other files."""
    if picture is None:
        return contextlib.nullcontext()
    require("matplotlib", "plot", "--plot")
    taken = {os.path.realpath(path).casefold() for path in others if path}
    if picture.suffix.lower() != ".png" or os.path.realpath(picture).casefold() in taken:
        raise ValueError("--plot needs a name that ends in .png, and is not that of an input or of OUT")
    return replacing(picture)


def draw_denoised(path: Path, before: Sliceable, after: Sliceable, layout: Layout) -> None:
    figure = _new_figure()
    plot.denoised(_middle(before, layout), _middle(after, layout), ax=figure.subplots())
    figure.savefig(path, format="png", dpi=130, bbox_inches="tight")


def draw_fit(path: Path, posterior: Posterior) -> None:
    figure = _new_figure()
    left, right = figure.subplots(1, 2)
    plot.prior(posterior, ax=left)
    plot.shrinkage(posterior, ax=right)
    figure.savefig(path, format="png")


def _new_figure() -> Any:
    return require("matplotlib.figure", "plot", "--plot").Figure(figsize=(12, 4.5), layout="constrained")


def _middle(values: Sliceable, layout: Layout) -> Array:
    """Return the middle of the first signal, or of its middle slice, with colour last. Complex gives magnitudes."""
    shown = layout.axes[-2:]
    colours = layout.channel if len(shown) == 2 and layout.channels in (3, 4) else ()
    index: list[int | slice] = [length // 2 if axis in layout.axes else 0 for axis, length in enumerate(layout.shape)]
    for axis in shown:
        middle = layout.shape[axis] // 2
        reach = SHOWN[len(shown)] // 2
        index[axis] = slice(max(middle - reach, 0), middle + reach)
    for axis in colours:
        index[axis] = slice(3)

    kept = sorted(shown + colours)
    part = np.asarray(values[tuple(index)])
    part = np.array(np.abs(part) if np.iscomplexobj(part) else part, float)  # a copy: the figure must map no file
    return np.atleast_1d(part.transpose([kept.index(axis) for axis in shown + colours]))
