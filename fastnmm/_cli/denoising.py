"""Denoising one file."""

import re
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastnmm import fit_denoiser
from fastnmm._cli import formats, report, rounding, streaming
from fastnmm._cli.drafts import replacing
from fastnmm._cli.errors import Unsupported, check_size
from fastnmm._cli.formats import Format, npy, zarr
from fastnmm._cli.formats.recording import ColourSpace, Encoding, Recording
from fastnmm._cli.report import Report
from fastnmm._cli.rounding import Harm
from fastnmm._cli.streaming import Execution
from fastnmm._denoise.layout import Layout
from fastnmm._inputs import checks
from fastnmm._types import Array

EXACT_IN_FLOAT64 = 1 << 53

INTEGER = re.compile(r"[+-]?\d+")


@dataclass(frozen=True)
class DenoiseFlags:
    """The flags of `fastnmm denoise`."""

    sigma: float | list[float] | None
    axes: Sequence[str] | None
    channel_axis: str | None
    method: str
    noise: str
    noise_sample: Recording | None
    encoding: Encoding | None
    plot: Path | None
    device: str | None
    execution: Execution


class _Job(NamedTuple):
    """One array of a file."""

    layout: Layout
    source: Recording
    converted: Recording  # the source, as the output's format holds it


def denoise_file(flags: DenoiseFlags, path: Path, output: Path) -> Report:
    formats.format_of(path)
    target = formats.format_of(output)
    with replacing(flags.plot) if flags.plot else nullcontext() as picture, formats.drafting(output) as draft:
        return _denoise_into(draft, picture, target, path, flags)


def _denoise_into(draft: Path, picture: Path | None, target: Format, path: Path, flags: DenoiseFlags) -> Report:
    with formats.format_of(path).read(path) as recordings:
        if len(recordings) > 1 and not target.HOLDS_SEVERAL:
            raise Unsupported(f"{path} holds images of different sizes or kinds, and {target.NAME} one; write a TIFF")
        for recording in recordings:
            _check_numbers(recording, path, flags.execution)
        jobs = [_job_for(recording, target, flags) for recording in recordings]
        estimates, reports = zip(*(_denoise(job, draft, flags) for job in jobs), strict=True)

        stored, note = _as_stored(jobs, estimates, target, flags)
        target.write(draft, stored, flags.execution)
        if picture:
            report.draw_denoised(picture, jobs[0].source.values, estimates[0].values, jobs[0].layout)

    each = [figures | {"dtype": kept.encoding.name} for figures, kept in zip(reports, stored, strict=True)]
    return (each[0] if len(each) == 1 else {"images": each}) | ({"note": note} if note else {})


def _check_numbers(recording: Recording, path: Path, execution: Execution) -> None:
    encoding = recording.encoding
    checks.numeric_dtype(encoding.dtype, str(path), complex_ok=True)
    if encoding.is_float or encoding.highest <= EXACT_IN_FLOAT64 or not recording.values.size:
        return
    values = streaming.computable(recording.values)
    extremes = streaming.computed(np.stack([np.nanmin(values), np.nanmax(values)]), execution)
    if any(abs(extreme) >= EXACT_IN_FLOAT64 for extreme in extremes.tolist()):
        raise Unsupported(f"{path} has integers of 2⁵³ or more, which would lose digits; subtract an offset first")


def _job_for(source: Recording, target: Format, flags: DenoiseFlags) -> _Job:
    """Return an array with its layout, after refusing all that can be refused before the work begins."""
    layout = _layout_of(source, flags.axes, flags.channel_axis)
    if source.axes is None:
        source = source.replace(channel_axis=next(iter(layout.channel), None))
    return _Job(layout, source, target.convert(source, flags.encoding))


def _denoise(job: _Job, draft: Path, flags: DenoiseFlags) -> tuple[Recording, Report]:
    """Return the estimate, in the units of the source, and the figures of its fit."""
    layout, source, converted = job
    execution = flags.execution
    sample = None
    if flags.noise_sample:
        sample = _matched_sample(flags.noise_sample, source, layout, axes_were_given=bool(flags.axes))
    noisy = zarr.staged(source, draft.with_name(f"{draft.name}.staged"), execution).colours()
    denoiser = fit_denoiser(
        noisy,
        flags.sigma,
        axes=layout.axes or None,
        channel_axis=next(iter(layout.channel), None),
        method=flags.method,
        noise=flags.noise,
        noise_sample=sample,
        workers=execution.workers,
        progress=execution.progress,
    )
    room = npy.mapped_output(source, converted.encoding, draft)
    estimate = denoiser(noisy, out=room, workers=execution.workers, progress=execution.progress, device=flags.device)

    figures: Report = {"noise": denoiser.noise, "sigma": denoiser.sigma, "mse": denoiser.mse}
    if source.encoding.is_packed:
        figures["scale"] = np.squeeze(source.encoding.scale)
    return source.with_colours(estimate), figures


def _as_stored(
    jobs: list[_Job], estimates: Sequence[Recording], target: Format, flags: DenoiseFlags
) -> tuple[list[Recording], str | None]:
    """Return the estimates as the output's format holds them, and a note if rounding was a problem."""
    stored = [target.convert(estimate, flags.encoding) for estimate in estimates]
    if flags.encoding:
        return stored, None

    note = None
    for number, job in enumerate(jobs):
        rounded = stored[number]
        harm = rounding.harm(job.converted, rounded, flags.execution)
        if harm is Harm.NONE:
            continue
        dtype = rounded.encoding.name
        finer = rounding.finer_encoding(rounded, flags.execution)
        try:
            # Metadata such as OME's cannot tell apart images of one dtype, so they all change.
            stored = [
                _in_floats(estimate, finer, target) if kept.encoding.name == dtype else kept
                for estimate, kept in zip(estimates, stored, strict=True)
            ]
            note = f"written as {finer.name}, since rounding to {dtype} would undo the result"
        except Unsupported:
            others = "a WAV file" if rounded.sound else "Zarr" if target.NAME == "TIFF" else "a TIFF"
            advice = f"this {target.NAME} cannot hold {finer.name}; write .npy or {others}"
            if harm is Harm.DESTROYS:
                raise Unsupported(
                    f"rounding to {dtype} would undo the result, and {advice}, or choose a --dtype yourself"
                ) from None
            note = f"rounding to {dtype} lost much of the gain, since {advice} to keep it"
    return stored, note


def _in_floats(estimate: Recording, floats: Encoding, target: Format) -> Recording:
    converted = target.convert(estimate, floats)
    if converted.appearance and converted.appearance.space is ColourSpace.INVERTED:
        raise Unsupported("floats have no value for black, so some viewers would show a negative")
    return converted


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
    if INTEGER.fullmatch(word):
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


def read_noise_sample(path: Path) -> Recording:
    """Return the file that `--noise-sample` names, copied to memory since an output may replace its file."""
    with formats.format_of(path).read(path) as (recording, *_):
        checks.numeric_dtype(recording.encoding.dtype, str(path), complex_ok=True)
        check_size(path, recording.values.size, "samples", "give a part of it")
        return recording.replace(values=np.array(recording.values), original=None)


def _matched_sample(sample: Recording, source: Recording, layout: Layout, *, axes_were_given: bool) -> Array:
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
        return np.moveaxis(signal, _channel_place(own), _channel_place(layout))
    return signal


def _channel_place(layout: Layout) -> int:
    """Return the place of the channels among the axes of one signal."""
    return sorted(layout.axes + layout.channel).index(layout.channel[0])
