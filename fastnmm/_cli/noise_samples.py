"""The file that `--noise-sample` names."""

from pathlib import Path

import numpy as np

from fastnmm._cli import formats
from fastnmm._cli.axes import layout_of
from fastnmm._cli.errors import check_size
from fastnmm._cli.formats.recording import Recording
from fastnmm._denoise.layout import Layout
from fastnmm._inputs import checks
from fastnmm._types import Array


def read(path: Path) -> Recording:
    """Return the sample, copied to memory since an output may replace its file."""
    with formats.format_of(path).read(path) as (recording, *_):
        checks.numeric_dtype(recording.encoding.dtype, str(path), complex_ok=True)
        check_size(path, recording.values.size, "samples", "give a part of it")
        return recording.replace(values=np.array(recording.values), original=None)


def for_signal(sample: Recording, source: Recording, layout: Layout, *, axes_were_given: bool) -> Array:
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
    own = layout if follows_source else layout_of(sample, None, None)
    signal = values[tuple(slice(None) if axis in own.axes + own.channel else 0 for axis in range(values.ndim))]
    if own.channel and layout.channel and len(own.axes) == len(layout.axes):
        return np.moveaxis(signal, _channel_place(own), _channel_place(layout))
    return signal


def _channel_place(layout: Layout) -> int:
    """Return the place of the channels among the axes of one signal."""
    return sorted(layout.axes + layout.channel).index(layout.channel[0])
