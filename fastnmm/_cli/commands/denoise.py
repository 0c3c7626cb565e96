"""Denoise signals, images or volumes."""

import argparse
import functools
import os
from pathlib import Path

from fastnmm._cli import folders, noise_samples
from fastnmm._cli.denoising import DenoiseFlags, denoise_file
from fastnmm._cli.errors import require
from fastnmm._cli.formats import FORMATS
from fastnmm._cli.formats.encoding import Encoding
from fastnmm._cli.report import Figures
from fastnmm._cli.streaming import Execution
from fastnmm._denoise.denoiser import METHODS, NOISES
from fastnmm._engine import gpu

INTEGERS = "uint8", "int8", "uint16", "int16", "int24", "uint32", "int32", "uint64", "int64"
DTYPES = *INTEGERS, "float16", "float32", "float64", "complex64", "complex128"


def numbers(text: str) -> list[float]:
    """Return the numbers that follow --sigma, which the program has joined with commas."""
    return [float(word) for word in text.split(",")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", type=Path, nargs="+", metavar="IN", help=f"one of {', '.join(FORMATS)}, or a folder of them")
    add("output", metavar="OUT", help="its suffix gives its format; for several inputs, a folder")
    add("--noise", choices=NOISES, default=NOISES[0], help="the kind of noise (default: %(default)s)")
    known_noise = parser.add_mutually_exclusive_group()
    known_noise.add_argument(
        "--sigma",
        type=numbers,
        metavar="S [S ...]",
        help="the noise in stored units: one value, or one for each channel or signal (default: estimated)",
    )
    known_noise.add_argument(
        "--noise-sample", type=Path, metavar="FILE", help="noise alone, such as a dark frame or a stretch of silence"
    )
    add("--axes", nargs="+", metavar="A", help="the axes to transform, by number or name (default: as the file says)")
    add("--channel-axis", metavar="A", help="the axis of channels, by number or name (default: as the file says)")
    add("--method", choices=METHODS, default=METHODS[0], help="(default: %(default)s)")
    add("--dtype", choices=DTYPES, metavar="D", help="round and clip to this (default: the input's, if that will do)")
    add("--device", metavar="D", help="cpu, cuda, or a numbered GPU such as cuda:1 (default: cpu)")
    add("--plot", type=Path, metavar="PNG", help="draw the input, the result and what was removed")


def run(options: argparse.Namespace) -> Figures:
    inputs = options.inputs
    output = Path(options.output)
    to_folder = len(inputs) > 1 or folders.is_plain_folder(inputs[0]) or _names_a_folder(options.output)
    if options.plot:
        _check_plot(options.plot, [*inputs, output, options.noise_sample], to_folder)

    gpu.chosen(options.device)  # refused before any file is read
    sigma = options.sigma
    flags = DenoiseFlags(
        sigma=sigma[0] if sigma and len(sigma) == 1 else sigma,
        axes=options.axes,
        channel_axis=options.channel_axis,
        method=options.method,
        noise=options.noise,
        noise_sample=options.noise_sample and noise_samples.read(options.noise_sample),
        encoding=options.dtype and Encoding.named(options.dtype),
        plot=options.plot,
        device=options.device,
        execution=Execution(options.workers, options.progress),
    )
    job = functools.partial(denoise_file, flags)
    if to_folder:
        return folders.run_each(job, inputs, output, progress=options.progress, print_lines=not options.json)
    return job(inputs[0], output)


def _names_a_folder(output: str) -> bool:
    """Return whether OUT is a folder. A pattern may match a single file, and that too goes into it."""
    path = Path(output)
    return path.suffix.lower() not in FORMATS and (
        folders.is_plain_folder(path) or (output.endswith("/") and not path.exists())
    )


def _check_plot(plot: Path, taken: list[Path | None], to_folder: bool) -> None:
    require("matplotlib", "plot", "--plot")
    if to_folder:
        raise ValueError("--plot draws one file, so OUT cannot be a folder")
    is_taken = any(os.path.realpath(plot).casefold() == os.path.realpath(path).casefold() for path in taken if path)
    if plot.suffix.lower() != ".png" or is_taken:
        raise ValueError("--plot needs a name that ends in .png, and is not that of an input or of OUT")
