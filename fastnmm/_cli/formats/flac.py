"""FLAC files (RFC 9639). Tags, pictures and other blocks of metadata are copied as they are."""

import contextlib
import io
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from fastnmm._cli.errors import Unsupported, decoding
from fastnmm._cli.formats import sounds
from fastnmm._cli.formats.coding import Coding
from fastnmm._cli.formats.recording import Recording, Sound
from fastnmm._cli.streaming import Effort

NAME = "FLAC"
HOLDS_SEVERAL = False

SUBTYPES = {"int8": "PCM_S8", "int16": "PCM_16", "int24": "PCM_24"}
MOST_CHANNELS = 8
HIGHEST_RATE = 655_350
MOST_FRAMES = 1 << 36  # that the header can give; libsndfile reports more for an unknown length
SIGNATURE = b"fLaC"
STREAM_INFO, SEEK_TABLE, COMMENTS = 0, 3, 4  # kinds of block
LAST_BLOCK = 0x80  # a flag beside the kind
BLOCK_HEAD = 4  # bytes of a block's kind and length
ID3_HEAD = 10  # bytes; the last four give the tag's length, seven bits in each
COUNT = struct.Struct("<I")
SPEAKERS_TAG = "WAVEFORMATEXTENSIBLE_CHANNEL_MASK"


class _Block(NamedTuple):
    kind: int
    body: bytes


@dataclass(frozen=True)
class _Metadata:
    id3: bytes  # a tag that some programs put before the signature
    blocks: list[_Block]


def _parse(file: BinaryIO) -> _Metadata:
    """Leaves the file at its first frame of sound."""
    id3 = file.read(ID3_HEAD)
    if id3.startswith(b"ID3"):
        id3 += file.read(sum(digit << (7 * place) for place, digit in enumerate(reversed(id3[-4:]))))
    else:
        id3 = b""
        file.seek(0)
    if file.read(len(SIGNATURE)) != SIGNATURE:
        raise ValueError("it does not begin like one")

    blocks = []
    while len(head := file.read(BLOCK_HEAD)) == BLOCK_HEAD:
        blocks.append(_Block(head[0] & ~LAST_BLOCK, file.read(int.from_bytes(head[1:], "big"))))
        if head[0] & LAST_BLOCK:
            return _Metadata(id3, blocks)
    raise ValueError("its metadata has no end")


@contextlib.contextmanager
def read(path: Path) -> Iterator[list[Recording]]:
    soundfile = sounds.library()
    with decoding(path, NAME):
        with path.open("rb") as file:
            metadata = _parse(file)
        tags = _tags(dict(metadata.blocks).get(COMMENTS, b""))
        speakers = int(tags.pop(SPEAKERS_TAG), 16) if SPEAKERS_TAG in tags else None
        with soundfile.SoundFile(path) as file:
            if file.frames > MOST_FRAMES:
                raise Unsupported(f"{path} does not give its length, as when written to a pipe; encode it again")
            recording = sounds.decode(path, file, Sound(file.samplerate, speakers, tags), metadata)
    yield [recording]


def _tags(body: bytes) -> dict[str, str]:
    """Vorbis comments: the encoder's name, a count, and texts of the form NAME=value, each after its length."""
    comments = io.BytesIO(body)

    def count() -> int:
        return int.from_bytes(comments.read(COUNT.size), "little")

    comments.read(count())
    tags: dict[str, str] = {}
    for _ in range(min(count(), len(body))):
        name, _, value = comments.read(count()).decode(errors="replace").partition("=")
        name = name.upper()
        tags[name] = f"{tags[name]}; {value}" if name in tags else value
    return tags


def _comments(sound: Sound) -> _Block:
    tags = dict(sound.tags)
    if sound.speakers is not None:
        tags[SPEAKERS_TAG] = f"0x{sound.speakers:04X}"
    texts = [f"{name}={value}".encode() for name, value in tags.items()]
    no_encoder_name = COUNT.pack(0)
    listed = b"".join(COUNT.pack(len(text)) + text for text in texts)
    return _Block(COMMENTS, no_encoder_name + COUNT.pack(len(texts)) + listed)


def adopt(recording: Recording, wanted: Coding | None) -> Recording:
    recording = sounds.adopt(recording, wanted, SUBTYPES, NAME)
    if recording.channels > MOST_CHANNELS or (recording.sound and recording.sound.rate > HIGHEST_RATE):
        raise Unsupported(f"FLAC holds {MOST_CHANNELS} channels at {HIGHEST_RATE} Hz at most; write a WAV file")
    if not recording.values.size:
        raise Unsupported("FLAC cannot hold a recording with no samples; write a WAV file")
    return recording


def write(path: Path, recordings: Sequence[Recording], effort: Effort) -> None:
    (recording,) = recordings
    sound = recording.sound
    assert sound is not None  # `adopt` saw to that
    fresh = io.BytesIO()
    sounds.library().write(fresh, sounds.frames(recording), sound.rate, SUBTYPES[recording.coding.name], format=NAME)
    fresh.seek(0)
    stream_info = _parse(fresh).blocks[0]

    kept = recording.origin if isinstance(recording.origin, _Metadata) else _Metadata(b"", [_comments(sound)])
    # A seek table holds offsets into the old frames. Players do without one.
    blocks = [stream_info, *(block for block in kept.blocks if block.kind not in (STREAM_INFO, SEEK_TABLE))]
    with path.open("wb") as file:
        file.write(kept.id3 + SIGNATURE)
        for number, (kind, body) in enumerate(blocks, start=1):
            flag = LAST_BLOCK if number == len(blocks) else 0
            file.write(bytes([kind | flag]) + len(body).to_bytes(BLOCK_HEAD - 1, "big") + body)
        file.write(fresh.read())
