"""The picture that `denoise --plot` draws."""

from pathlib import Path
from typing import Any

import numpy as np

from fastnmm._cli.streaming import Array
from fastnmm._denoise.layout import Layout

SHOWN = {1: 100_000, 2: 1024}  # samples along each axis, from the middle, by the number of axes


def draw(path: Path, before: Any, after: Any, layout: Layout) -> None:
    from matplotlib.figure import Figure

    from fastnmm import plot  # here, since it needs an extra

    figure = Figure(figsize=(12, 4.5), layout="constrained")
    plot.denoised(_middle(before, layout), _middle(after, layout), ax=figure.subplots())
    figure.savefig(path, format="png", dpi=130, bbox_inches="tight")


def _middle(values: Any, layout: Layout) -> Array:
    """The middle of the first signal, or of its middle slice, with colour last."""
    shown = layout.axes[-2:]
    colours = layout.channel if len(shown) == 2 and layout.channels in (3, 4) else ()
    index: list[Any] = [length // 2 if axis in layout.axes else 0 for axis, length in enumerate(layout.shape)]
    for axis in shown:
        reach = SHOWN[len(shown)] // 2
        index[axis] = slice(max(index[axis] - reach, 0), index[axis] + reach)
    for axis in colours:
        index[axis] = slice(3)

    kept = sorted(shown + colours)
    part = np.array(values[tuple(index)], float)  # a copy, so that the figure keeps no file mapped
    return np.atleast_1d(part.transpose([kept.index(axis) for axis in shown + colours]))
