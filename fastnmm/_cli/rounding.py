"""The dtype of a result: the input's, unless rounding the estimate to that would undo it."""

import enum
import math
from collections.abc import Sequence

import numpy as np

from fastnmm._cli import streaming
from fastnmm._cli.errors import Unsupported
from fastnmm._cli.formats import Format
from fastnmm._cli.formats.recording import Encoding, Recording
from fastnmm._types import Array

# We judge by a few blocks from all over the result, since a lazy one is computed again for it.
SAMPLED_BLOCKS = 8
SAMPLED_BLOCK_SIZE = 1 << 18

COARSE_NOISE = 2  # steps of the dtype. If more than this was removed, rounding puts back under 2% of its power.
SLIGHT_NOISE = 0.1  # steps. If less was removed, there is no result to lose.
HIDDEN = 0.15  # rounding's error over what was removed: 2% of its power, as in a silent channel
PUTS_BACK = 0.5  # the same: a quarter of its power
BLURS = 0.1  # rounding's error over the estimate's own spread, which then covers under three steps
FLATTENS = 0.25  # the same, when it covers about one
SHIFTS = 0.01  # of the total, as when a faint background of counts becomes zero
EXACT_IN_FLOAT32 = 1 << 16  # below this, float32 has 256 values to each integer


class Harm(enum.IntEnum):
    NONE = 0
    WEAKENS = 1  # much of the gain is lost, but the result is no worse than the input
    DESTROYS = 2


def as_stored(
    noisy: Sequence[Recording], estimates: Sequence[Recording], target: Format, wanted: Encoding | None
) -> tuple[list[Recording], str | None]:
    """Return the estimates as a format holds them, and a note if rounding was a problem. `noisy` is converted."""
    stored = [target.convert(estimate, wanted) for estimate in estimates]
    note = None
    for number, before in enumerate(noisy):
        rounded = stored[number]
        if wanted or not (harm := _harm(before, rounded)):
            continue
        dtype = rounded.encoding.name
        finer = _finer_encoding(rounded)
        try:
            # Metadata such as OME's cannot tell apart images of one dtype, so they all change.
            stored = [
                _in_floats(estimate, finer, target) if kept.encoding.name == dtype else kept
                for estimate, kept in zip(estimates, stored, strict=True)
            ]
            note = f"written as {finer.name}, since rounding to {dtype} would undo the result"
        except Unsupported:
            others = "a WAV file" if rounded.sound else "Zarr" if target.name == "TIFF" else "a TIFF"
            advice = f"this {target.name} cannot hold {finer.name}; write .npy or {others}"
            if harm is Harm.DESTROYS:
                raise Unsupported(
                    f"rounding to {dtype} would undo the result, and {advice}, or choose a --dtype yourself"
                ) from None
            note = f"rounding to {dtype} lost much of the gain, since {advice} to keep it"
    return stored, note


def _in_floats(estimate: Recording, floats: Encoding, target: Format) -> Recording:
    converted = target.convert(estimate, floats)
    if converted.appearance and converted.appearance.space == "inverted":
        raise Unsupported("floats have no value for black, so some viewers would show a negative")
    return converted


def _harm(before: Recording, after: Recording) -> Harm:
    """Return the worst that rounding does to any channel. The colours of a picture are judged together."""
    encoding = after.encoding
    if encoding.dtype.name in ("float32", "float64") or encoding.is_complex or not after.values.size:
        return Harm.NONE
    noisy = _sampled_rows(before)
    estimate = _sampled_rows(after)
    is_colour_picture = after.appearance is not None and len(estimate) >= 3 and "C" not in after.axis_names
    if not is_colour_picture:
        return max(_harm_to_channel(*channel, encoding) for channel in zip(noisy, estimate, strict=True))
    # Viewers do not show colours in floats, which is worse than a weaker result.
    return Harm.DESTROYS if _harm_to_channel(noisy, estimate, encoding) is Harm.DESTROYS else Harm.NONE


def _finer_encoding(recording: Recording) -> Encoding:
    """Return float32, or float64 if the values or the mark of their gaps need it."""
    single = Encoding.named("float32")
    encoding = recording.encoding
    if encoding.float_dtype == single.dtype:
        return single
    largest = np.nanmax(np.abs(_sampled_rows(recording)), initial=0)
    is_enough = largest < EXACT_IN_FLOAT32 and all(map(single.holds, encoding.markers))
    return single if is_enough else Encoding.named("float64")


def _sampled_rows(recording: Recording) -> Array:
    """Return a row of samples for each channel but alpha."""
    values = streaming.computable(recording.values)
    values = values[None] if recording.channel_axis is None else np.moveaxis(values, recording.channel_axis, 0)
    boxes = streaming.boxes(values.shape, (len(values),) + (1,) * (values.ndim - 1), SAMPLED_BLOCK_SIZE)
    chosen = np.unique((np.arange(SAMPLED_BLOCKS) + 0.5) * len(boxes) // SAMPLED_BLOCKS).astype(int)
    parts = [values[boxes[number]].reshape(len(values), -1) for number in chosen]
    rows = streaming.computed(np.concatenate(parts, axis=1))
    return np.delete(np.asarray(rows, float), recording.alpha, axis=0)


def _harm_to_channel(noisy: Array, estimate: Array, encoding: Encoding) -> Harm:
    """Return what rounding does to one channel."""
    is_known = np.isfinite(estimate)
    noisy = noisy[is_known]
    estimate = estimate[is_known]
    if not estimate.size:
        return Harm.NONE
    if encoding.is_float:
        estimate = estimate.clip(np.finfo(encoding.dtype).min, np.finfo(encoding.dtype).max)
        rounded = estimate.astype(encoding.dtype)
        step = _rms(estimate) * float(np.finfo(encoding.dtype).eps)
    else:
        step = encoding.step
        rounded = step * np.rint(estimate / step)

    error = rounded - estimate
    removed = _rms(noisy - estimate)
    if removed >= COARSE_NOISE * step:
        return Harm.NONE
    if noisy.min() >= 0 and abs(error.sum()) > SHIFTS * np.abs(estimate).sum():
        return Harm.DESTROYS
    if removed < SLIGHT_NOISE * step or _rms(error) < HIDDEN * removed:
        return Harm.NONE

    spread = float(estimate.std())
    if _rms(error) > FLATTENS * spread:
        return Harm.DESTROYS
    return Harm.WEAKENS if _rms(error) > min(PUTS_BACK * removed, BLURS * spread) else Harm.NONE


def _rms(values: Array) -> float:
    return math.sqrt(np.mean(np.square(values)))
