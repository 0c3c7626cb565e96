"""Denoise signals, images or volumes."""

import argparse
import functools
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from fastnmm import fit_denoiser
from fastnmm._cli import errors, formats, report, rounding, streaming
from fastnmm._cli.drafts import is_zarr, is_zarr_group
from fastnmm._cli.errors import Unsupported
from fastnmm._cli.formats import FORMATS, Format
from fastnmm._cli.formats.recording import Encoding, Recording
from fastnmm._cli.report import Report
from fastnmm._denoise.denoiser import METHODS, NOISES
from fastnmm._denoise.layout import Layout
from fastnmm._engine import gpu
from fastnmm._types import Array

EXACT_IN_FLOAT64 = 1 << 53
INTEGERS = "uint8", "int8", "uint16", "int16", "int24", "uint32", "int32", "uint64", "int64"
DTYPES = *INTEGERS, "float16", "float32", "float64", "complex64", "complex128"


def sigmas(text: str) -> float | list[float]:
    """Return the numbers that follow --sigma, which the program has joined with commas."""
    return [float(word) for word in text.split(",")] if "," in text else float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", type=Path, nargs="+", metavar="IN", help=f"one of {', '.join(FORMATS)}, or a folder of them")
    add("output", metavar="OUT", help="its suffix gives its format; for several inputs, a folder")
    add("--noise", choices=NOISES, default=NOISES[0], help="the kind of noise (default: %(default)s)")
    known_noise = parser.add_mutually_exclusive_group()
    known_noise.add_argument(
        "--sigma",
        type=sigmas,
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


def run(options: argparse.Namespace) -> Report:
    inputs = options.inputs
    output = Path(options.output)
    # A pattern may match a single file, and that too goes into a folder.
    names_folder = _is_plain_folder(output) or (options.output.endswith("/") and not output.exists())
    is_many = len(inputs) > 1 or _is_plain_folder(inputs[0])
    to_folder = is_many or (names_folder and output.suffix.lower() not in FORMATS)
    if options.plot and to_folder:
        raise ValueError("--plot draws one file, so OUT cannot be a folder")
    gpu.chosen(options.device)  # refused before any file is read
    options.sample = options.noise_sample and _read_noise_sample(options.noise_sample)

    def job(path: Path, output: Path) -> Report:
        with report.plot_draft(options.plot, [path, output, options.noise_sample]) as picture:
            return formats.transform(path, output, functools.partial(_denoise, options, path, picture))

    return _run_each(job, inputs, output, options) if to_folder else job(inputs[0], output)


def _denoise(
    options: argparse.Namespace, path: Path, picture: Path | None, sources: list[Recording], target: Format, draft: Path
) -> Report:
    """Denoise each array of a file, after refusing all that can be refused before the work begins."""
    wanted = options.dtype and Encoding.named(options.dtype)
    if len(sources) > 1 and target.name != "TIFF":
        raise Unsupported(f"{path} holds images of different sizes or kinds, and {target.name} one; write a TIFF")
    jobs = []
    for source in sources:
        _refuse_long_integers(source, path)
        layout = _layout_of(source, options.axes, options.channel_axis)
        if source.axes is None:
            source = source._replace(channel_axis=next(iter(layout.channel), None))
        jobs.append((source, layout, target.convert(source, wanted)))

    estimates, reports = [], []
    for source, layout, converted in jobs:
        noisy = source.colours()
        execution = {"workers": options.workers, "progress": options.progress}
        denoiser = fit_denoiser(
            noisy,
            options.sigma,
            axes=layout.axes or None,
            channel_axis=next(iter(layout.channel), None),
            method=options.method,
            noise=options.noise,
            noise_sample=options.sample and _matched_sample(options.sample, source, layout, bool(options.axes)),
            **execution,
        )
        room = formats.mapped_output(source, converted.encoding, draft)
        estimates.append(source.with_colours(denoiser(noisy, out=room, device=options.device, **execution)))
        scale = {"scale": np.squeeze(source.encoding.scale)} if source.encoding.is_packed else {}
        reports.append({"noise": denoiser.noise, "sigma": denoiser.sigma, "mse": denoiser.mse} | scale)

    _, layouts, unchanged = zip(*jobs, strict=True)
    stored, note = rounding.as_stored(unchanged, estimates, target, wanted)
    target.write(draft, *stored)
    if picture:
        report.draw_denoised(picture, sources[0].values, estimates[0].values, layouts[0])
    each = [figures | {"dtype": kept.encoding.name} for figures, kept in zip(reports, stored, strict=True)]
    return (each[0] if len(each) == 1 else {"images": each}) | ({"note": note} if note else {})


def _refuse_long_integers(recording: Recording, path: Path) -> None:
    if recording.encoding.is_float or recording.encoding.highest <= EXACT_IN_FLOAT64 or not recording.values.size:
        return
    values = streaming.computable(recording.values)
    extremes = streaming.computed(np.stack([np.nanmin(values), np.nanmax(values)]))
    if any(abs(extreme) >= EXACT_IN_FLOAT64 for extreme in extremes.tolist()):
        raise Unsupported(f"{path} has integers of 2⁵³ or more, which would lose digits; subtract an offset first")


def _layout_of(recording: Recording, axes_flag: Sequence[str] | None, channel_flag: str | None) -> Layout:
    """Return which axes to transform: as the file says, unless the flags say otherwise."""
    shape = recording.values.shape
    axes = [axis for word in axes_flag or () for axis in _axes_named(word, recording, "--axes")] or recording.axes
    channel_axis = None
    if channel_flag is not None:
        channel_axis, *others = _axes_named(channel_flag, recording, "--channel-axis")
        if others:
            raise ValueError(f"--channel-axis takes one axis, and {channel_flag} names {1 + len(others)}")
    elif recording.channel_axis not in [axis % len(shape) for axis in axes or () if shape]:
        channel_axis = recording.channel_axis

    try:
        return Layout.of(shape, axes, channel_axis)
    except ValueError as error:  # give the library's advice in the words of the command line
        message = re.sub(r"axes=\((.*?),?\)", lambda axes: "--axes " + axes[1].replace(",", ""), str(error))
        message = message.replace("channel_axis=", "--channel-axis ").replace("pass axes", "pass --axes")
        raise ValueError("; ".join(filter(None, [message, _axis_names(recording)]))) from None


def _axes_named(word: str, recording: Recording, flag: str) -> list[int]:
    """Return the axes that a word means: a number, a name, or several names of one letter, such as ZYX."""
    if re.fullmatch(r"[+-]?\d+", word):
        return [int(word)]
    names = recording.axis_names
    folded = [name and name.casefold() for name in names]
    for wanted, known in ([word], names), ([word.casefold()], folded), (list(word.casefold()), folded):
        if wanted and all(known.count(name) == 1 for name in wanted):
            return [known.index(name) for name in wanted]
    raise ValueError(f"{flag} {word} does not name one axis; {_axis_names(recording) or 'the file names none'}")


def _axis_names(recording: Recording) -> str:
    named = [f"{name} ({axis})" for axis, name in enumerate(recording.axis_names) if name]
    return f"the file's axes are {', '.join(named)}" if named else ""


def _read_noise_sample(path: Path) -> Recording:
    """Return the file that `--noise-sample` names, copied to memory since an output may replace its file."""
    recording = formats.format_of(path).numbers_in(path)[0]
    errors.check_size(path, recording.values.size, "samples", "give a part of it")
    return recording._replace(values=np.array(recording.values))


def _matched_sample(sample: Recording, source: Recording, layout: Layout, axes_were_given: bool) -> Array:
    """Return the first signal of a noise sample, in the source's units, and with its axes in the source's order."""
    values: Array = sample.colours()
    if sample.sound and source.sound:
        rate, source_rate = sample.sound.rate, source.sound.rate
        if rate != source_rate:
            raise ValueError(f"the noise sample is at {rate} Hz, and the input at {source_rate}; resample it")
        values = values * (source.encoding.full_scale / sample.encoding.full_scale)
    elif sample.encoding.is_packed or source.encoding.is_packed:
        values = (sample.encoding.meaning(values) - source.encoding.offset) / source.encoding.scale

    follows_source = sample.axes is None or axes_were_given
    if follows_source and values.ndim != len(layout.shape):
        return values  # it must then have just the axes of one signal
    own = layout if follows_source else _layout_of(sample, None, None)
    signal = values[tuple(slice(None) if axis in own.axes + own.channel else 0 for axis in range(values.ndim))]
    if own.channel and layout.channel and len(own.axes) == len(layout.axes):
        places = (sorted(each.axes + each.channel).index(each.channel[0]) for each in (own, layout))
        return np.moveaxis(signal, *places)
    return signal


def _is_plain_folder(path: Path) -> bool:
    return path.is_dir() and not is_zarr(path)


def _files_in(inputs: Sequence[Path]) -> list[Path]:
    """Return the inputs, with each folder replaced by the files in it that we know."""
    files = []
    for path in inputs:
        if not _is_plain_folder(path):
            files.append(path)
            continue
        visible = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
        known = [entry for entry in visible if formats.suffix_of(entry) in FORMATS]
        if not known:
            raise ValueError(f"the folder {path} has no file that ends in one of {', '.join(FORMATS)}")
        files += known
    return files


def _outputs_in(folder: Path, inputs: Sequence[Path]) -> list[tuple[Path, Path]]:
    """Return each input with its output. Names that differ only in case are one name on many disks."""
    if not folder.is_dir() and (folder.exists() or folder.suffix.lower() in FORMATS):
        raise ValueError(f"with several inputs OUT must be a folder, and {folder} is the name of a file")
    if is_zarr(folder) and not is_zarr_group(folder):
        raise ValueError(f"with several inputs OUT must be a folder, and {folder} is a Zarr array")

    jobs: dict[str, tuple[Path, Path]] = {}
    for path in inputs:
        output = folder / path.name
        if is_zarr(path) and formats.suffix_of(output) != ".zarr":  # it comes out of a group
            output = folder / f"{path.name}.zarr"
        name = output.name.casefold()
        if name in jobs:
            raise ValueError(f"{jobs[name][0]} and {path} would both be written to {output}; run them separately")
        jobs[name] = path, output
    return list(jobs.values())


def _run_each(
    job: Callable[[Path, Path], Report], inputs: Sequence[Path], folder: Path, options: argparse.Namespace
) -> Report:
    """Run a job on each file, and return a summary. A file that fails is reported, and the rest go on."""
    jobs = _outputs_in(folder, _files_in(inputs))
    is_new = not folder.exists()
    folder.mkdir(exist_ok=True)
    results: list[Report] = []
    for path, output in tqdm(jobs, unit=" files", leave=False, disable=not options.progress):
        try:
            with errors.printing_warnings(f"{path}: "):
                figures = job(path, output)
        except Exception as error:  # even one that we did not foresee must not stop a night's work
            results.append({"input": str(path), "error": errors.one_line(error)})
            tqdm.write(f"fastnmm: {path}: {errors.one_line(error)}", sys.stderr)
            continue
        results.append({"input": str(path), "output": str(output)} | figures)
        if not options.json:
            tqdm.write(f"{path}: {report.as_line(figures)}")

    failed = sum("error" in result for result in results)
    if is_new and failed == len(results):
        folder.rmdir()
    return {"written": len(results) - failed, "failed": failed, "files": results if options.json else None}
