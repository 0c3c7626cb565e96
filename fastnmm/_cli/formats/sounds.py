"""What the sound formats share. libsndfile codes the samples."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fastnmm._cli.errors import Unsupported, require
from fastnmm._cli.formats import limits
from fastnmm._cli.formats.coding import Coding
from fastnmm._cli.formats.recording import Recording, Sound
from fastnmm._cli.streaming import Array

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
WORD = 32  # libsndfile passes integers in the top bits of a word of this many


def library() -> Any:
    return require("soundfile", "io", "sound")


def decode(path: Path, file: Any, sound: Sound, origin: object) -> Recording:
    """Read an open `SoundFile`, with the integers that it stores."""
    limits.check_read_whole(path, file.frames * file.channels)
    coding = Coding.named(DTYPES.get(file.subtype, "int16"))
    if coding.is_float:
        values = file.read(file.frames, coding.name)
    else:
        values = (file.read(file.frames, "int32") >> (WORD - coding.depth)).astype(coding.dtype)
    if len(values) < file.frames:
        raise ValueError(f"it has {len(values)} of its {file.frames} frames")
    return Recording(
        values,
        coding,
        axis_names=("time", "channel")[: values.ndim],
        axes=(0,),
        channel_axis=1 if values.ndim == 2 else None,
        sound=sound,
        origin=origin,
    )


def full_scale(coding: Coding) -> float:
    return 1.0 if coding.is_float else -coding.lowest


def adopt(recording: Recording, wanted: Coding | None, subtypes: Mapping[str, str], format_name: str) -> Recording:
    """A recording in one of the dtypes of `subtypes`, as loud as it was."""
    library()
    if recording.sound is None:
        raise Unsupported(f"only sound has the sample rate that {format_name} needs; write .npy or the input's format")
    coding = wanted or recording.coding
    if coding.name == "uint8":  # WAV's way to store int8
        coding = Coding.named("int8")
    if coding.name not in subtypes:
        raise Unsupported(f"{format_name} cannot hold {coding.name}; --dtype must be one of {', '.join(subtypes)}")
    if coding == recording.coding:
        return recording
    gain = full_scale(coding) / full_scale(recording.coding)
    return recording.but(values=recording.values * recording.coding.float_dtype.type(gain), coding=coding)


def frames(recording: Recording) -> Array:
    """The samples as libsndfile takes them."""
    coding = recording.coding
    stored = coding.encode_whole(recording.values)
    return stored if coding.is_float else stored.astype(np.int32) << (WORD - coding.depth)
