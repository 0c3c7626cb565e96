"""What the sound formats share. libsndfile codes the samples."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
from soundfile import SoundFile

from fastnmm._cli.errors import Unsupported, check_read_whole
from fastnmm._cli.formats.recording import Encoding, Recording, Sound
from fastnmm._types import Array

# By libsndfile's names. It decodes any other encoding, such as µ-law or ADPCM, to 16 bits.
DTYPES = {
    "PCM_U8": "int8",
    "PCM_S8": "int8",
    "PCM_16": "int16",
    "PCM_24": "int24",
    "PCM_32": "int32",
    "FLOAT": "float32",
    "DOUBLE": "float64",
}


def _word(encoding: Encoding) -> tuple[str, int]:
    """Return the dtype in which libsndfile passes samples, and how many bits up in it they lie."""
    if encoding.is_float:
        return encoding.name, 0
    bits = 16 if encoding.depth <= 16 else 32
    return f"int{bits}", bits - encoding.depth


def decode(path: Path, file: SoundFile, sound: Sound, original: object) -> Recording:
    """Return the recording in an open file, with the integers that it stores."""
    check_read_whole(path, file.frames * file.channels)
    encoding = Encoding.named(DTYPES.get(file.subtype, "int16"))
    dtype, shift = _word(encoding)
    values = file.read(file.frames, dtype)
    if len(values) < file.frames:
        raise ValueError(f"it has {len(values)} of its {file.frames} frames")
    return Recording(
        (values >> shift).astype(encoding.dtype, copy=False) if shift else values,
        encoding,
        axis_names=("time", "channel")[: values.ndim],
        axes=(0,),
        channel_axis=1 if values.ndim == 2 else None,
        sound=sound,
        original=original,
    )


def convert(recording: Recording, wanted: Encoding | None, dtypes: Collection[str], format_name: str) -> Recording:
    """Return a recording in one of `dtypes`, as loud as it was."""
    if recording.sound is None:
        raise Unsupported(f"only sound has the sample rate that {format_name} needs; write .npy or the input's format")
    encoding = wanted or recording.encoding
    if encoding.name == "uint8":  # WAV's way to store int8
        encoding = Encoding.named("int8")
    if encoding.name not in dtypes:
        raise Unsupported(f"{format_name} cannot hold {encoding.name}; --dtype must be one of {', '.join(dtypes)}")
    if encoding.name == recording.encoding.name:
        return recording
    gain = recording.encoding.float_dtype.type(encoding.full_scale / recording.encoding.full_scale)
    return recording.replace(values=recording.values * gain, encoding=encoding)


def stored_frames(recording: Recording) -> Array:
    """Return the rounded samples, as libsndfile takes them."""
    stored = recording.encoding.encode_whole(recording.values)
    dtype, shift = _word(recording.encoding)
    return np.left_shift(stored, shift, dtype=dtype) if shift else stored
