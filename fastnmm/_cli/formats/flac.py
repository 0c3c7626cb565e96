"""FLAC files (RFC 9639). Tags, pictures and other blocks of metadata are copied as they are."""

import contextlib
import io
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import soundfile

from fastnmm._cli.errors import Unsupported, decoding
from fastnmm._cli.formats import sounds
from fastnmm._cli.formats.recording import Encoding, Recording, Sound
from fastnmm._cli.streaming import Execution

NAME = "FLAC"
HOLDS_SEVERAL = False

SUBTYPES = {"int8": "PCM_S8", "int16": "PCM_16", "int24": "PCM_24"}
MOST_CHANNELS = 8
HIGHEST_RATE = 65_535  # that a frame's header can give, in hertz or in tens of hertz
SIGNATURE = b"fLaC"
STREAM_INFO, SEEK_TABLE, COMMENTS = 0, 3, 4  # kinds of block
LAST_BLOCK = 0x80  # a flag beside the kind
BLOCK_HEAD = 4  # bytes of a block's kind and length
ID3_HEAD = 10  # bytes; the last four give the tag's length, seven bits in each
COUNT = struct.Struct("<I")
SPEAKERS_TAG = "WAVEFORMATEXTENSIBLE_CHANNEL_MASK"
USUAL_SPEAKERS = {3: 0x7, 4: 0x33, 5: 0x607, 6: 0x60F, 7: 0x70F, 8: 0x63F}  # without that tag, by channels (§9.1.3)


class _Metadata(NamedTuple):
    id3: bytes  # a tag that some programs put before the signature
    blocks: list[tuple[int, bytes]]  # kinds and bodies


def _parse(file: BinaryIO) -> _Metadata:
    """Return a file's metadata, and leave the file at its first frame of sound."""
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
        blocks.append((head[0] & ~LAST_BLOCK, file.read(int.from_bytes(head[1:], "big"))))
        if head[0] & LAST_BLOCK:
            return _Metadata(id3, blocks)
    raise ValueError("its metadata has no end")


@contextlib.contextmanager
def read(path: Path) -> Iterator[list[Recording]]:
    with decoding(path, NAME):
        with path.open("rb") as file:
            metadata = _parse(file)
        # These eight bytes end in 5 bits of depth and 36 of length.
        (fields,) = struct.unpack_from(">10xQ", dict(metadata.blocks)[STREAM_INFO])
        fields, length = divmod(fields, 1 << 36)
        depth = fields % 32 + 1
        if f"int{depth}" not in SUBTYPES:
            raise Unsupported(f"{path} has {depth} bits a sample, and we read FLAC of 8, 16 or 24; decode it to WAV")
        if not length:
            raise Unsupported(f"{path} does not give its length, as when written to a pipe; encode it again")

        tags = _tags(dict(metadata.blocks).get(COMMENTS, b""))
        with soundfile.SoundFile(path) as file:
            speakers = int(tags.pop(SPEAKERS_TAG), 16) if SPEAKERS_TAG in tags else USUAL_SPEAKERS.get(file.channels)
            recording = sounds.decode(path, file, Sound(file.samplerate, speakers, tags), metadata)
    yield [recording]


def _tags(body: bytes) -> dict[str, str]:
    """Return the Vorbis comments in a block: after the encoder's name and a count, texts of the form NAME=value."""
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


def _comments(sound: Sound, channels: int) -> bytes:
    """Return the block of tags for a new file."""
    tags = dict(sound.tags)
    if sound.speakers is not None or channels in USUAL_SPEAKERS:  # a mask of 0 says that channels are not speakers
        tags[SPEAKERS_TAG] = f"0x{sound.speakers or 0:04X}"
    texts = [f"{name}={value}".encode() for name, value in tags.items()]
    no_encoder_name = COUNT.pack(0)
    listed = b"".join(COUNT.pack(len(text)) + text for text in texts)
    return no_encoder_name + COUNT.pack(len(texts)) + listed


def convert(recording: Recording, wanted: Encoding | None) -> Recording:
    recording = sounds.convert(recording, wanted, SUBTYPES, NAME)
    assert recording.sound is not None
    rate = recording.sound.rate
    if (rate if rate % 10 else rate // 10) > HIGHEST_RATE:
        raise Unsupported(
            f"we write FLAC at up to {HIGHEST_RATE} Hz, or ten times any such rate, and not at {rate}; write a WAV file"
        )
    if recording.channels > MOST_CHANNELS or not recording.values.size:
        raise Unsupported(f"FLAC holds {MOST_CHANNELS} channels at most, and one sample at least; write a WAV file")
    return recording


def write(path: Path, recordings: Sequence[Recording], execution: Execution) -> None:
    (recording,) = recordings
    sound = recording.sound
    assert sound is not None  # `convert` saw to that
    fresh = io.BytesIO()
    soundfile.write(fresh, sounds.stored_frames(recording), sound.rate, SUBTYPES[recording.encoding.name], format=NAME)
    fresh.seek(0)
    stream_info = _parse(fresh).blocks[0]

    original = recording.original
    if not isinstance(original, _Metadata):
        original = _Metadata(b"", [(COMMENTS, _comments(sound, recording.channels))])
    # A seek table holds offsets into the old frames. Players do without one.
    blocks = [stream_info, *((kind, body) for kind, body in original.blocks if kind not in (STREAM_INFO, SEEK_TABLE))]
    with path.open("wb") as file:
        file.write(original.id3 + SIGNATURE)
        for number, (kind, body) in enumerate(blocks, start=1):
            flag = LAST_BLOCK if number == len(blocks) else 0
            file.write(bytes([kind | flag]) + len(body).to_bytes(BLOCK_HEAD - 1, "big") + body)
        file.write(fresh.read())
