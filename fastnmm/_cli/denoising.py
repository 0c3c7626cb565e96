"""Denoising one file."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fastnmm import fit_denoiser
from fastnmm._cli import formats, noise_samples, preview, rounding, streaming
from fastnmm._cli.axes import layout_of
from fastnmm._cli.drafts import replacing
from fastnmm._cli.errors import Unsupported
from fastnmm._cli.formats import Format, npy, zarr
from fastnmm._cli.formats.encoding import Encoding
from fastnmm._cli.formats.recording import ColourSpace, Recording
from fastnmm._cli.report import Figures
from fastnmm._cli.rounding import Harm
from fastnmm._cli.streaming import Execution
from fastnmm._denoise.layout import Layout
from fastnmm._inputs import checks

EXACT_IN_FLOAT64 = 1 << 53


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


@dataclass(frozen=True)
class _Input:
    layout: Layout
    source: Recording
    converted: Recording  # the source, as the output's format holds it


@dataclass(frozen=True)
class _Denoised:
    image: _Input
    estimate: Recording  # in the units of the source
    figures: Figures


def denoise_file(flags: DenoiseFlags, path: Path, output: Path) -> Figures:
    formats.format_of(path)
    target = formats.format_of(output)
    with contextlib.ExitStack() as drafts:
        picture = drafts.enter_context(replacing(flags.plot)) if flags.plot else None
        draft = drafts.enter_context(formats.drafting(output))
        return _denoise_into(draft, picture, target, path, flags)


def _denoise_into(draft: Path, picture: Path | None, target: Format, path: Path, flags: DenoiseFlags) -> Figures:
    with formats.format_of(path).read(path) as recordings:
        if len(recordings) > 1 and not target.HOLDS_SEVERAL:
            raise Unsupported(f"{path} holds images of different sizes or kinds, and {target.NAME} one; write a TIFF")
        for recording in recordings:
            _check_numbers(recording, path, flags.execution)
        images = [_check_input(recording, target, flags) for recording in recordings]
        results = [_denoise(image, draft, flags) for image in images]

        stored, note = _as_stored(results, target, flags)
        target.write(draft, stored, flags.execution)
        if picture:
            first = results[0]
            preview.draw(picture, first.image.source.values, first.estimate.values, first.image.layout)

    each = [result.figures | {"dtype": kept.encoding.name} for result, kept in zip(results, stored, strict=True)]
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


def _check_input(source: Recording, target: Format, flags: DenoiseFlags) -> _Input:
    """Return an image with its layout, after refusing all that can be refused before the work begins."""
    layout = layout_of(source, flags.axes, flags.channel_axis)
    if source.axes is None:
        source = source.replace(channel_axis=next(iter(layout.channel), None))
    return _Input(layout, source, target.convert(source, flags.encoding))


def _denoise(image: _Input, draft: Path, flags: DenoiseFlags) -> _Denoised:
    layout = image.layout
    source = image.source
    execution = flags.execution
    sample = None
    if flags.noise_sample:
        sample = noise_samples.for_signal(flags.noise_sample, source, layout, axes_were_given=bool(flags.axes))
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
    room = npy.mapped_output(source, image.converted.encoding, draft)
    estimate = denoiser(noisy, out=room, workers=execution.workers, progress=execution.progress, device=flags.device)

    figures: Figures = {"noise": denoiser.noise, "sigma": denoiser.sigma, "mse": denoiser.mse}
    if source.encoding.is_packed:
        figures["scale"] = np.squeeze(source.encoding.scale)
    return _Denoised(image, source.with_colours(estimate), figures)


def _as_stored(results: list[_Denoised], target: Format, flags: DenoiseFlags) -> tuple[list[Recording], str | None]:
    """Return the estimates as the output's format holds them, and a note if rounding was a problem."""
    stored = [target.convert(result.estimate, flags.encoding) for result in results]
    if flags.encoding:
        return stored, None

    note = None
    for number, result in enumerate(results):
        rounded = stored[number]
        harm = rounding.harm(result.image.converted, rounded, flags.execution)
        if harm is Harm.NONE:
            continue
        dtype = rounded.encoding.name
        finer = rounding.finer(rounded, flags.execution)
        try:
            # Metadata such as OME's cannot tell apart images of one dtype, so they all change.
            stored = [
                _in_floats(other.estimate, finer, target) if kept.encoding.name == dtype else kept
                for other, kept in zip(results, stored, strict=True)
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
