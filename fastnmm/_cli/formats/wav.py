"""WAV files, RF64 and big-endian ones included. Every chunk but the samples' own is copied as it is."""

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

NAME = "WAV"
HOLDS_SEVERAL = False

SUBTYPES = {dtype: subtype for subtype, dtype in sounds.DTYPES.items() if subtype != "PCM_S8"}
COMPANDED = "ULAW", "ALAW"  # these code each sample alone, so they can be written again without further loss
BYTE_ORDERS = {b"RIFF": "<", b"RF64": "<", b"RIFX": ">"}
FILE_HEAD = 12  # bytes of the signature, the size and "WAVE"
CHUNK_HEAD = 8  # bytes of a chunk's kind and size
SEE_DS64 = 0xFFFFFFFF  # a size that RF64 gives in its own chunk
LENGTH_UNKNOWN = 0x7FFF0000  # programs that write to a pipe claim about this many bytes, or more
DS64 = struct.Struct("<QQQI")  # bytes of the file and of the samples, frames, and the length of a table
OF_THE_SAMPLES = {b"ds64", b"PEAK", b"levl", b"MD5 "}  # sizes, peaks and a checksum, which would be stale

INTEGERS, FLOATS, EXTENSIBLE = 1, 3, 0xFFFE  # format codes
PLAIN_FORMAT = "HHIIHH"  # code, channels, frames a second, bytes a second, bytes a frame, bits a sample
EXTENSION = "HHII"  # its own size, valid bits, speakers, and the code as the start of a GUID
EXTENSION_SIZE = 22
REST_OF_GUID = bytes.fromhex("00001000800000aa00389b71")
TAGS = {
    b"INAM": "TITLE",
    b"IART": "ARTIST",
    b"IPRD": "ALBUM",
    b"ICRD": "DATE",
    b"IGNR": "GENRE",
    b"ITRK": "TRACKNUMBER",
    b"ICMT": "COMMENT",
    b"ICOP": "COPYRIGHT",
    b"ISFT": "SOFTWARE",
}


class _Chunk(NamedTuple):
    kind: bytes
    body: bytes


@dataclass(frozen=True)
class _Container:
    signature: bytes
    chunks: list[_Chunk]  # in order; that of the samples is empty
    trailer: bytes = b""  # what follows the last whole chunk, such as an ID3 tag

    @property
    def order(self) -> str:
        return BYTE_ORDERS[self.signature]

    def extension(self) -> tuple[int | None, bytes]:
        """The speaker mask, and the end of the GUID, which sets ambisonic sound apart."""
        body = dict(self.chunks).get(b"fmt ", b"")
        fields = struct.Struct(self.order + PLAIN_FORMAT + EXTENSION)
        if len(body) < fields.size + len(REST_OF_GUID):
            return None, REST_OF_GUID
        code, *_, speakers, _ = fields.unpack_from(body)
        return (speakers, body[fields.size :][: len(REST_OF_GUID)]) if code == EXTENSIBLE else (None, REST_OF_GUID)


@dataclass(frozen=True)
class _Origin:
    container: _Container
    subtype: str


@contextlib.contextmanager
def read(path: Path) -> Iterator[list[Recording]]:
    soundfile = sounds.library()
    with decoding(path, NAME):
        with path.open("rb") as file:
            container = _parse(file, path.stat().st_size)
        with soundfile.SoundFile(path) as file:
            speakers, _ = container.extension()
            sound = Sound(file.samplerate, speakers, _tags(container))
            recording = sounds.decode(path, file, sound, _Origin(container, file.subtype))
    yield [recording]


def _parse(file: BinaryIO, size: int) -> _Container:
    head = file.read(FILE_HEAD)
    signature = head[:4]
    if signature not in BYTE_ORDERS or not head.endswith(b"WAVE"):
        raise ValueError("it does not begin like one")

    chunks: list[_Chunk] = []
    while file.tell() + CHUNK_HEAD <= size:
        kind, length = struct.unpack(BYTE_ORDERS[signature] + "4sI", file.read(CHUNK_HEAD))
        left = size - file.tell()
        if kind == b"data":
            length = length_of_samples = _samples_length(length, left, dict(chunks).get(b"ds64"))
            file.seek(length, io.SEEK_CUR)
            chunks.append(_Chunk(kind, b""))
        elif length <= left and kind.isascii() and kind.decode().isprintable():
            chunks.append(_Chunk(kind, file.read(length)))
        else:
            file.seek(-CHUNK_HEAD, io.SEEK_CUR)
            break
        if length % 2 and file.read(1).strip(b"\0 "):  # some programs leave out the byte that pads an odd length
            file.seek(-1, io.SEEK_CUR)

    if [chunk.kind for chunk in chunks].count(b"data") != 1:
        raise ValueError("it does not have one chunk of samples")
    trailer = file.read()
    if trailer and not length_of_samples:
        raise ValueError("its header gives no samples, as when a recording is broken off")
    return _Container(signature, chunks, trailer)


def _samples_length(claimed: int, left: int, ds64: bytes | None) -> int:
    if ds64 and claimed == SEE_DS64:
        _, claimed, _, _ = DS64.unpack_from(ds64)
    elif claimed >= LENGTH_UNKNOWN:
        return min(claimed, left)
    if claimed > left:
        raise ValueError(f"it has {left} of {claimed} bytes of sound")
    return claimed


def _tags(container: _Container) -> dict[str, str]:
    tags = {}
    for body in (body for kind, body in container.chunks if kind == b"LIST" and body.startswith(b"INFO")):
        at = len(b"INFO")
        while at + CHUNK_HEAD <= len(body):
            kind, length = struct.unpack_from(container.order + "4sI", body, at)
            at += CHUNK_HEAD
            if kind in TAGS:
                tags[TAGS[kind]] = _text(body[at : at + length].rstrip(b"\0"))
            at += length + length % 2
    return tags


def _text(encoded: bytes) -> str:
    """WAV names no encoding. Accents in Windows' own are hardly ever valid UTF-8."""
    try:
        return encoded.decode()
    except UnicodeDecodeError:
        return encoded.decode("cp1252", "replace")


def adopt(recording: Recording, wanted: Coding | None) -> Recording:
    return sounds.adopt(recording, wanted, SUBTYPES, NAME)


def write(path: Path, recordings: Sequence[Recording], effort: Effort) -> None:
    (recording,) = recordings
    sound = recording.sound
    assert sound is not None  # `adopt` saw to that
    origin = recording.origin if isinstance(recording.origin, _Origin) else _Origin(_new_container(sound), "")
    container = origin.container
    order = container.order

    is_companded = origin.subtype in COMPANDED and recording.coding.name == "int16"
    subtype = origin.subtype if is_companded else SUBTYPES[recording.coding.name]
    samples = io.BytesIO()
    endian = "LITTLE" if order == "<" else "BIG"
    sounds.library().write(samples, sounds.frames(recording), sound.rate, subtype, endian, "RAW")

    frame_count = len(recording.values)
    renewed = {b"data": samples.getvalue(), b"fact": struct.pack(order + "I", min(frame_count, SEE_DS64))}
    if subtype != origin.subtype:
        renewed[b"fmt "] = _format_chunk(recording, sound, container)
    chunks = [_Chunk(kind, renewed.get(kind, body)) for kind, body in container.chunks if kind not in OF_THE_SAMPLES]
    _write_container(path, _Container(container.signature, chunks, container.trailer), frame_count)


def _new_container(sound: Sound) -> _Container:
    info = b""
    for kind, name in TAGS.items():
        if name in sound.tags:
            text = sound.tags[name].encode() + b"\0"
            info += struct.pack("<4sI", kind, len(text)) + text + bytes(len(text) % 2)
    tags = [_Chunk(b"LIST", b"INFO" + info)] if info else []
    return _Container(b"RIFF", [_Chunk(b"fmt ", b""), *tags, _Chunk(b"data", b"")])


def _format_chunk(recording: Recording, sound: Sound, container: _Container) -> bytes:
    depth = recording.coding.depth
    code = FLOATS if recording.coding.is_float else INTEGERS
    frame_size = recording.channels * depth // 8
    sizes = recording.channels, sound.rate, sound.rate * frame_size, frame_size, depth
    if sound.speakers is None:
        return struct.pack(container.order + PLAIN_FORMAT, code, *sizes)
    _, rest_of_guid = container.extension()
    extension = struct.pack(container.order + EXTENSION, EXTENSION_SIZE, depth, sound.speakers, code)
    return struct.pack(container.order + PLAIN_FORMAT, EXTENSIBLE, *sizes) + extension + rest_of_guid


def _write_container(path: Path, container: _Container, frame_count: int) -> None:
    chunks = container.chunks
    size = len(b"WAVE") + sum(CHUNK_HEAD + len(body) + len(body) % 2 for _, body in chunks)
    is_rf64 = container.signature == b"RF64" or size >= SEE_DS64
    if is_rf64 and container.order != "<":
        raise Unsupported("a big-endian WAV file holds 4 GB at most; choose a narrower --dtype")
    if is_rf64:
        size += CHUNK_HEAD + DS64.size
        chunks = [_Chunk(b"ds64", DS64.pack(size, len(dict(chunks)[b"data"]), frame_count, 0)), *chunks]

    head = struct.Struct(container.order + "4sI")
    with path.open("wb") as file:
        file.write(head.pack(b"RF64", SEE_DS64) if is_rf64 else head.pack(container.signature, size))
        file.write(b"WAVE")
        for kind, body in chunks:
            length = SEE_DS64 if is_rf64 and kind == b"data" else len(body)
            file.writelines([head.pack(kind, length), body, bytes(len(body) % 2)])
        file.write(container.trailer)
