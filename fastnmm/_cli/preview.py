"""The pictures that `--plot` draws."""

from pathlib import Path
from typing import Any

import numpy as np

from fastnmm import Posterior, plot
from fastnmm._cli.errors import require
from fastnmm._cli.streaming import AnyArray
from fastnmm._denoise.layout import Layout
from fastnmm._types import Array

SHOWN = {1: 100_000, 2: 1024}  # samples along each axis, from the middle, by the number of axes


def draw(path: Path, before: AnyArray, after: AnyArray, layout: Layout) -> None:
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


def _middle(values: AnyArray, layout: Layout) -> Array:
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
