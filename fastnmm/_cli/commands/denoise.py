"""Denoise a signal, an image or a volume."""

import argparse
import contextlib
import re
from pathlib import Path
from typing import Any

import numpy as np

from fastnmm._cli import arrays
from fastnmm._cli.drafts import replacing
from fastnmm._cli.errors import require
from fastnmm._cli.formats import FORMATS
from fastnmm._cli.formats.recording import Recording
from fastnmm._denoise.denoiser import METHODS, NOISES, fit_denoiser
from fastnmm._denoise.layout import Layout
from fastnmm._engine.blocks import Array, working_dtype
from fastnmm._inputs import checks

KNOWN = *arrays.SUFFIXES, *FORMATS
DTYPES = "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "float16", "float32", "float64"
PLOTTED = {1: 100_000, 2: 1024}  # samples along each axis, from the middle


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, metavar="IN", help=f"one of {', '.join(KNOWN)}")
    parser.add_argument("output", type=Path, metavar="OUT", help="its suffix gives its format")
    parser.add_argument("--sigma", type=float, metavar="S", help="the noise, in the file's units (default: estimated)")
    parser.add_argument(
        "--axes", type=int, nargs="+", metavar="A", help="the axes to transform (default: as the file says)"
    )
    parser.add_argument(
        "--channel-axis", type=int, metavar="A", help="the axis of channels (default: as the file says)"
    )
    parser.add_argument("--method", choices=METHODS, default=METHODS[0])
    parser.add_argument("--noise", choices=NOISES, default=NOISES[0])
    parser.add_argument("--dtype", choices=DTYPES, metavar="D", help="round and clip to this (default: the input's)")
    parser.add_argument("--plot", type=Path, metavar="PNG", help="draw the input, the result and what was removed")


def _layout(source: Recording, options: argparse.Namespace) -> Layout:
    """What the file says of its axes, unless the flags say otherwise."""
    shape, axes, channel = source.values.shape, options.axes or source.axes, options.channel_axis
    if channel is None and source.channel_axis not in [axis % len(shape) for axis in axes or ()]:
        channel = source.channel_axis
    try:
        return Layout.of(shape, axes, channel)
    except ValueError as error:
        with_flags = re.sub(r"axes=\((.*?),?\)", lambda axes: "--axes " + axes[1].replace(",", ""), str(error))
        raise ValueError(
            with_flags.replace("channel_axis=", "--channel-axis ").replace("pass axes", "pass --axes")
        ) from None


def _glimpse(values: Any, layout: Layout) -> Array:
    """The middle of the first signal, or of its middle slice, with colour last."""
    shown = layout.axes[-2:]
    colours = layout.channel if len(shown) == 2 and layout.channels in (3, 4) else ()
    index: list[Any] = [length // 2 if axis in layout.axes else 0 for axis, length in enumerate(layout.shape)]
    for axis in shown:
        index[axis] = slice(max(index[axis] - PLOTTED[len(shown)] // 2, 0), index[axis] + PLOTTED[len(shown)] // 2)
    for axis in colours:
        index[axis] = slice(3)
    return np.atleast_1d(np.asarray(values[tuple(index)], float).transpose(np.argsort(np.argsort(shown + colours))))


def _plot(path: Path, before: Any, after: Any, layout: Layout) -> None:
    from matplotlib.figure import Figure

    from fastnmm import plot

    figure = Figure(figsize=(12, 4.5), layout="constrained")
    plot.denoised(_glimpse(before, layout), _glimpse(after, layout), ax=figure.subplots())
    figure.savefig(path, format="png", dpi=130, bbox_inches="tight")


def run(options: argparse.Namespace) -> dict[str, Any]:
    kind, out_kind = arrays.kind_of(options.input, KNOWN), arrays.kind_of(options.output, KNOWN, written=True)
    if options.plot:
        require("matplotlib", "plot", "--plot")
        taken = options.input.resolve(), options.output.resolve()
        if options.plot.suffix.lower() != ".png" or options.plot.resolve() in taken:
            raise ValueError("--plot needs a name that ends in .png, and is not that of IN or OUT")
    source = FORMATS[kind].read(options.input) if kind in FORMATS else Recording(arrays.read(options.input))
    checks.numeric_dtype(source.values.dtype, str(options.input))
    layout, dtype = _layout(source, options), np.dtype(options.dtype or source.values.dtype).newbyteorder("=")
    if dtype.kind == "b":
        raise ValueError(f"{options.input} holds single bits, which cannot hold a denoised value; pass --dtype float32")
    if source.axes is None:
        source.channel_axis = next(iter(layout.channel), None)
    write_media = FORMATS[out_kind].writer(source, dtype) if out_kind in FORMATS else None
    x = source.colours()
    settings = {"workers": options.workers, "progress": options.progress}

    with contextlib.ExitStack() as drafts:
        draft = drafts.enter_context(replacing(options.output))
        picture = drafts.enter_context(replacing(options.plot)) if options.plot else None
        axes, channel = layout.axes or None, next(iter(layout.channel), None)
        denoiser = fit_denoiser(
            x, options.sigma, axes=axes, channel_axis=channel, method=options.method, noise=options.noise, **settings
        )
        # A .npy file may not fit in memory, so its estimate goes to disk too, straight to the output if that can be.
        direct = kind == out_kind == ".npy" and dtype == working_dtype(x.dtype)
        on_disk = draft if direct else draft.with_name("floats")
        room = arrays.new_npy(on_disk, x.shape, working_dtype(x.dtype)) if kind == ".npy" else None
        result = source.with_colours(denoiser(x, out=room, **settings))
        if write_media:
            write_media(draft, result := np.asarray(result))
        elif not direct:
            arrays.write(draft, out_kind == ".zarr", result, dtype, source.values, options.workers, options.progress)
        if picture:
            _plot(picture, source.values, result, layout)
        del room, result  # Windows cannot rename a mapped file
    return {"sigma": denoiser.sigma, "mse": denoiser.mse}
