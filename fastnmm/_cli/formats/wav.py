"""WAV files."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from fastnmm._cli.errors import decoding, require
from fastnmm._cli.formats.recording import Recording, Writer, in_dtype
from fastnmm._engine.blocks import Array

# libsndfile gives integers with their top bits filled. We keep the values that the file holds.
_WAV = {
    "PCM_U8": ("int8", 8),
    "PCM_16": ("int16", 16),
    "PCM_24": ("int32", 24),
    "PCM_32": ("int32", 32),
    "FLOAT": ("float32", 1),
    "DOUBLE": ("float64", 1),
}
_LENGTH_UNKNOWN = 0x7FFF0000  # programs that write to a pipe claim about this many bytes, or more


def read(path: Path) -> Recording:
    soundfile = require("soundfile", "io", "WAV")
    with decoding(path, "WAV"), soundfile.SoundFile(path) as file:
        if (sizes := re.search(r"data : (\d+) \(should be (\d+)\)", file.extra_info)) and int(sizes[2]) < int(
            sizes[1]
        ) < _LENGTH_UNKNOWN:
            raise ValueError(f"it has {sizes[2]} of {sizes[1]} bytes of sound")
        dtype, bits = _WAV.get(file.subtype, _WAV["PCM_16"])
        values = file.read(file.frames, dtype if bits == 1 else "int32")
        values = values if bits == 1 else (values >> (32 - bits)).astype(dtype)
        kept = {
            "samplerate": file.samplerate,
            "subtype": file.subtype,
            "format": file.format,
            "tags": file.copy_metadata(),
        }
    return Recording(values, (0,), 1 if values.ndim == 2 else None, (), 24 if bits == 24 else None, {".wav": kept})


def writer(source: Recording, dtype: np.dtype[Any]) -> Writer:
    soundfile = require("soundfile", "io", "WAV")
    if ".wav" not in source.extras:
        raise ValueError("only a WAV file has the sample rate that a WAV file needs; write .npy or the input's format")
    options = dict(source.extras[".wav"])
    subtypes = {name: subtype for subtype, (name, _) in _WAV.items()} | {"uint8": "PCM_U8"}
    tags, (_, bits_before) = options.pop("tags"), _WAV.get(options["subtype"], _WAV["PCM_16"])
    if dtype.name not in subtypes:
        raise ValueError(f"WAV cannot hold {dtype}; --dtype must be one of {', '.join(subtypes)}")
    options["subtype"] = options["subtype"] if dtype == source.values.dtype else subtypes[dtype.name]
    name, bits = _WAV.get(options["subtype"], _WAV["PCM_16"])

    def write(path: Path, values: Array) -> None:
        values = values * 2.0 ** (bits - bits_before)  # each depth has its own full scale, and loudness must not change
        stored = values.astype(name) if bits == 1 else in_dtype(values, np.dtype(np.int32), bits) << (32 - bits)
        with soundfile.SoundFile(path, "w", channels=values[0].size if len(values) else 1, **options) as file:
            for tag, text in tags.items():
                setattr(file, tag, text)
            file.write(stored)

    return write
