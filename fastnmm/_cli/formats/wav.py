"""WAV files, RF64 and big-endian ones included. Every chunk but the samples' own is copied as it is."""

import contextlib
import dataclasses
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
SAMPLE_SIZES = {INTEGERS: (1, 2, 3, 4), FLOATS: (4, 8), 6: (1,), 7: (1,)}  # in bytes, by code; also A-law and µ-law
CODED_IN_BLOCKS = 0x02, 0x11, 0x31  # Microsoft's and IMA's ADPCM, and GSM
FORMAT_FIELDS = "HHIIHHHHII12s"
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


class _FormatChunk(NamedTuple):
    """The fields of the `fmt ` chunk."""

    code: int
    channels: int
    rate: int
    bytes_a_second: int
    block_size: int  # bytes of a frame, or of a block of ADPCM
    bits: int
    extension_size: int
    valid_bits: int  # for ADPCM and GSM, the frames in a block
    speakers: int
    extended_code: int  # the start of a GUID
    rest_of_guid: bytes  # this sets ambisonic sound apart


class _WavChunks(NamedTuple):
    signature: bytes
    chunks: list[tuple[bytes, bytes]]  # kinds and bodies, in order; an original's chunk of samples is empty
    trailer: bytes = b""  # what follows the last whole chunk, such as an ID3 tag
    subtype: str = ""  # libsndfile's name for the encoding

    @property
    def order(self) -> str:
        return BYTE_ORDERS[self.signature]

    @property
    def format(self) -> _FormatChunk:
        fields = struct.Struct(self.order + FORMAT_FIELDS)
        return _FormatChunk(*fields.unpack_from(dict(self.chunks).get(b"fmt ", b"") + bytes(fields.size)))


@contextlib.contextmanager
def read(path: Path) -> Iterator[list[Recording]]:
    with decoding(path, NAME):
        with path.open("rb") as file:
            container = _parse(file, path.stat().st_size)
        format = container.format
        is_extensible = format.code == EXTENSIBLE
        code = format.extended_code if is_extensible else format.code
        size = (format.bits + 7) // 8
        is_known = size in SAMPLE_SIZES.get(code, ()) and format.block_size == size * format.channels
        if not is_known and code not in CODED_IN_BLOCKS:
            raise Unsupported(
                f"{path} has WAV's encoding {code:#06x}, with {format.bits} bits a sample and {format.block_size} "
                "bytes a frame, which we do not read; convert it to ordinary PCM"
            )
        with soundfile.SoundFile(path) as file:
            sound = Sound(file.samplerate, format.speakers if is_extensible else None, _tags(container))
            recording = sounds.decode(path, file, sound, container._replace(subtype=file.subtype))
        if code in CODED_IN_BLOCKS:
            recording = _without_padding(path, recording, container)
        elif code == INTEGERS and (valid_bits := format.valid_bits if is_extensible else format.bits):
            # The result keeps to the valid bits, such as 24 in 32, if the samples do.
            step = 1 << max(recording.encoding.depth - valid_bits, 0)
            if step > 1 and not (recording.values & (step - 1)).any():
                recording = recording.replace(encoding=dataclasses.replace(recording.encoding, step=step))
    yield [recording]


def _without_padding(path: Path, recording: Recording, container: _WavChunks) -> Recording:
    """Return a recording without the frames that only fill its last block, as the `fact` chunk tells."""
    frames = len(recording.values)
    fact = dict(container.chunks).get(b"fact")
    (stated,) = struct.unpack_from(container.order + "I", fact) if fact else (frames,)
    # libsndfile reads up to two blocks too many, and writes a count that it has divided by the number of channels.
    if abs(frames - stated) >= 2 * container.format.valid_bits or stated == frames // recording.channels:
        return recording
    if stated > frames:
        raise Unsupported(f"{path} ends in part of an ADPCM block, which we would lose; convert it to ordinary PCM")
    return recording.replace(values=recording.values[:stated])


def _parse(file: BinaryIO, size: int) -> _WavChunks:
    head = file.read(FILE_HEAD)
    signature = head[:4]
    if signature not in BYTE_ORDERS or not head.endswith(b"WAVE"):
        raise ValueError("it does not begin like one")

    chunks: list[tuple[bytes, bytes]] = []
    while file.tell() + CHUNK_HEAD <= size:
        kind, length = struct.unpack(BYTE_ORDERS[signature] + "4sI", file.read(CHUNK_HEAD))
        left = size - file.tell()
        if kind == b"data":
            length = length_of_samples = _samples_length(length, left, dict(chunks).get(b"ds64"))
            file.seek(length, io.SEEK_CUR)
            chunks.append((kind, b""))
        elif length <= left and kind.isascii() and kind.decode().isprintable():
            chunks.append((kind, file.read(length)))
        else:
            file.seek(-CHUNK_HEAD, io.SEEK_CUR)
            break
        if length % 2 and file.read(1).strip(b"\0 "):  # some programs leave out the byte that pads an odd length
            file.seek(-1, io.SEEK_CUR)

    if [kind for kind, _ in chunks].count(b"data") != 1:
        raise ValueError("it does not have one chunk of samples")
    trailer = file.read()
    if trailer and not length_of_samples:
        raise ValueError("its header gives no samples, as when a recording is broken off")
    return _WavChunks(signature, chunks, trailer)


def _samples_length(claimed: int, left: int, ds64: bytes | None) -> int:
    """Return how many bytes of samples there are, of the `left` that follow the head of their chunk."""
    if ds64 and claimed == SEE_DS64:
        _, claimed, _, _ = DS64.unpack_from(ds64)
    elif claimed >= LENGTH_UNKNOWN:
        return min(claimed, left)
    if claimed > left:
        raise ValueError(f"it has {left} of {claimed} bytes of sound")
    return claimed


def _tags(container: _WavChunks) -> dict[str, str]:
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
    """Return a tag's text. WAV names no character set, but accents in Windows' own are hardly ever valid UTF-8."""
    try:
        return encoded.decode()
    except UnicodeDecodeError:
        return encoded.decode("cp1252", "replace")


def convert(recording: Recording, wanted: Encoding | None) -> Recording:
    return sounds.convert(recording, wanted, SUBTYPES, NAME)


def write(path: Path, recordings: Sequence[Recording], execution: Execution) -> None:
    (recording,) = recordings
    sound = recording.sound
    assert sound is not None  # `convert` saw to that
    container = recording.original if isinstance(recording.original, _WavChunks) else _new_container(sound)

    is_companded = container.subtype in COMPANDED and recording.encoding.name == "int16"
    subtype = container.subtype if is_companded else SUBTYPES[recording.encoding.name]
    samples = io.BytesIO()
    endian = "LITTLE" if container.order == "<" else "BIG"
    soundfile.write(samples, sounds.stored_frames(recording), sound.rate, subtype, endian, "RAW")

    frame_count = len(recording.values)
    renewed = {b"data": samples.getvalue(), b"fact": struct.pack(container.order + "I", min(frame_count, SEE_DS64))}
    if subtype != container.subtype:
        renewed[b"fmt "] = _format_chunk(recording, sound, container)
    chunks = [(kind, renewed.get(kind, body)) for kind, body in container.chunks if kind not in OF_THE_SAMPLES]
    _write_container(path, container._replace(chunks=chunks), frame_count)


def _new_container(sound: Sound) -> _WavChunks:
    info = b""
    for kind, name in TAGS.items():
        if name in sound.tags:
            text = sound.tags[name].encode() + b"\0"
            info += struct.pack("<4sI", kind, len(text)) + text + bytes(len(text) % 2)
    tags = [(b"LIST", b"INFO" + info)] if info else []
    return _WavChunks(b"RIFF", [(b"fmt ", b""), *tags, (b"data", b"")])


def _format_chunk(recording: Recording, sound: Sound, container: _WavChunks) -> bytes:
    encoding = recording.encoding
    code = FLOATS if encoding.is_float else INTEGERS
    frame_size = recording.channels * encoding.depth // 8
    sizes = recording.channels, sound.rate, sound.rate * frame_size, frame_size, encoding.depth
    if sound.speakers is None:
        return struct.pack(container.order + "HHIIHH", code, *sizes)
    rest_of_guid = container.format.rest_of_guid if container.format.code == EXTENSIBLE else REST_OF_GUID
    extension = EXTENSION_SIZE, encoding.depth, sound.speakers, code, rest_of_guid
    return struct.pack(container.order + FORMAT_FIELDS, EXTENSIBLE, *sizes, *extension)


def _write_container(path: Path, container: _WavChunks, frame_count: int) -> None:
    chunks = container.chunks
    size = len(b"WAVE") + sum(CHUNK_HEAD + len(body) + len(body) % 2 for _, body in chunks)
    is_rf64 = container.signature == b"RF64" or size >= SEE_DS64
    if is_rf64 and container.order != "<":
        raise Unsupported("a big-endian WAV file holds 4 GB at most; choose a narrower --dtype")
    if is_rf64:
        size += CHUNK_HEAD + DS64.size
        chunks = [(b"ds64", DS64.pack(size, len(dict(chunks)[b"data"]), frame_count, 0)), *chunks]

    head = struct.Struct(container.order + "4sI")
    with path.open("wb") as file:
        file.write(head.pack(b"RF64", SEE_DS64) if is_rf64 else head.pack(container.signature, size))
        file.write(b"WAVE")
        for kind, body in chunks:
            length = SEE_DS64 if is_rf64 and kind == b"data" else len(body)
            file.writelines([head.pack(kind, length), body, bytes(len(body) % 2)])
        file.write(container.trailer)
