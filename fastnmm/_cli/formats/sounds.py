"""WAV and FLAC files. libsndfile codes the samples, and the rest of a file is copied as it is."""

import dataclasses
import io
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np
import soundfile

from fastnmm._cli.errors import Unsupported, check_read_whole
from fastnmm._cli.formats import Format
from fastnmm._cli.formats.recording import Encoding, Recording, Sound

# libsndfile's name for each dtype. It decodes any other encoding, such as µ-law or ADPCM, to 16 bits.
WAV_SUBTYPES = {"int8": "PCM_U8", "int16": "PCM_16", "int24": "PCM_24", "int32": "PCM_32"}
WAV_SUBTYPES |= {"float32": "FLOAT", "float64": "DOUBLE"}
FLAC_SUBTYPES = {"int8": "PCM_S8", "int16": "PCM_16", "int24": "PCM_24"}
DTYPES = {subtype: dtype for dtype, subtype in [*WAV_SUBTYPES.items(), *FLAC_SUBTYPES.items()]}

# WAV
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
FORMAT_FIELDS = "HHIIHH"  # code, channels, rate, bytes a second, bytes of a frame or block, bits
EXTENSION_FIELDS = "HHII12s"  # its size, valid bits or the frames in a block, speakers, and a GUID that has the code
EXTENSION_SIZE = 22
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

# FLAC (RFC 9639)
MOST_CHANNELS = 8
HIGHEST_RATE = 65_535  # that a frame's header can give, in hertz or in tens of hertz
FLAC_SIGNATURE = b"fLaC"
STREAM_INFO, SEEK_TABLE, COMMENTS = 0, 3, 4  # kinds of block
LAST_BLOCK = 0x80  # a flag beside the kind
BLOCK_HEAD = 4  # bytes of a block's kind and length
ID3_HEAD = 10  # bytes; the last four give the tag's length, seven bits in each
COUNT = struct.Struct("<I")
SPEAKERS_TAG = "WAVEFORMATEXTENSIBLE_CHANNEL_MASK"
USUAL_SPEAKERS = {3: 0x7, 4: 0x33, 5: 0x607, 6: 0x60F, 7: 0x70F, 8: 0x63F}  # without that tag, by channels (§9.1.3)


class _SoundFormat(Format):
    subtypes: Mapping[str, str]  # libsndfile's name for each dtype that the format holds
    subtype = ""  # that of the file that was read

    def convert(self, recording: Recording, wanted: Encoding | None) -> Recording:
        """Return a recording that is as loud as it was."""
        if recording.sound is None:
            raise Unsupported(f"only sound has the sample rate that {self.name} needs; write .npy or IN's format")
        encoding = wanted or recording.encoding
        if encoding.name == "uint8":  # WAV's way to store int8
            encoding = Encoding.named("int8")
        if encoding.name not in self.subtypes:
            dtypes = ", ".join(self.subtypes)
            raise Unsupported(f"{self.name} cannot hold {encoding.name}; --dtype must be one of {dtypes}")
        if encoding.name == recording.encoding.name:
            return recording
        gain = recording.encoding.float_dtype.type(encoding.full_scale / recording.encoding.full_scale)
        return recording._replace(values=recording.values * gain, encoding=encoding)

    def _decode(self, path: Path, speakers: int | None, tags: Mapping[str, str]) -> Recording:
        """Return the recording in a file, with the integers that it stores."""
        with soundfile.SoundFile(path) as file:
            check_read_whole(path, file.frames * file.channels)
            self.subtype = file.subtype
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
            sound=Sound(file.samplerate, speakers, tags),
        )

    def _encode(self, recording: Recording, rate: int, subtype: str, **options: str) -> io.BytesIO:
        """Return the file that libsndfile makes of the rounded samples."""
        stored = recording.encoding.encode_whole(recording.values)
        dtype, shift = _word(recording.encoding)
        file = io.BytesIO()
        soundfile.write(file, np.left_shift(stored, shift, dtype=dtype) if shift else stored, rate, subtype, **options)
        file.seek(0)
        return file


def _word(encoding: Encoding) -> tuple[str, int]:
    """Return the dtype in which libsndfile passes samples, and how many bits up in it they lie."""
    if encoding.is_float:
        return encoding.name, 0
    bits = 16 if encoding.depth <= 16 else 32
    return f"int{bits}", bits - encoding.depth


class Wav(_SoundFormat):
    """WAV, with RF64 and big-endian files."""

    name = "WAV"
    subtypes = WAV_SUBTYPES
    signature = b"RIFF"
    order = "<"
    chunks: Sequence[tuple[bytes, bytes]] = ()  # kinds and bodies, but for the samples' own body
    trailer = b""  # what follows the last whole chunk, such as an ID3 tag
    rest_of_guid = bytes.fromhex("00001000800000aa00389b71")  # ambisonic sound has another

    def read(self, path: Path) -> list[Recording]:
        self._parse(path)
        fields = struct.Struct(self.order + FORMAT_FIELDS + EXTENSION_FIELDS)
        described = fields.unpack_from(dict(self.chunks).get(b"fmt ", b"") + bytes(fields.size))
        code, channels, _, _, block_size, bits, _, block_frames = described[:8]
        valid_bits, speakers = bits, None
        if code == EXTENSIBLE:
            valid_bits, speakers, code, self.rest_of_guid = described[7:]
        size = (bits + 7) // 8
        if code not in CODED_IN_BLOCKS and (size not in SAMPLE_SIZES.get(code, ()) or block_size != size * channels):
            raise Unsupported(
                f"{path} has WAV's encoding {code:#06x}, with {bits} bits a sample and {block_size} bytes a frame, "
                "which we do not read; convert it to ordinary PCM"
            )

        recording = self._decode(path, speakers, self._tags())
        if code in CODED_IN_BLOCKS:
            return [self._without_padding(path, recording, block_frames)]
        # The result keeps to the valid bits, such as 24 in 32, if the samples do.
        step = 1 << max(recording.encoding.depth - valid_bits, 0)
        if code == INTEGERS and valid_bits and step > 1 and not (recording.values & (step - 1)).any():
            return [recording._replace(encoding=dataclasses.replace(recording.encoding, step=step))]
        return [recording]

    def _parse(self, path: Path) -> None:
        with path.open("rb") as file:
            head = file.read(FILE_HEAD)
            self.signature = head[:4]
            if self.signature not in BYTE_ORDERS or not head.endswith(b"WAVE"):
                raise ValueError("it does not begin like one")
            self.order = BYTE_ORDERS[self.signature]
            size = path.stat().st_size
            chunks: list[tuple[bytes, bytes]] = []
            while (left := size - file.tell() - CHUNK_HEAD) >= 0:
                kind, length = struct.unpack(self.order + "4sI", file.read(CHUNK_HEAD))
                if kind == b"data" and length >= LENGTH_UNKNOWN:
                    ds64 = dict(chunks).get(b"ds64")
                    length = DS64.unpack_from(ds64)[1] if ds64 and length == SEE_DS64 else min(length, left)
                if kind == b"data":
                    if (length_of_samples := length) > left:
                        raise ValueError(f"it has {left} of {length} bytes of sound")
                    file.seek(length, io.SEEK_CUR)
                elif length > left or not (kind.isascii() and kind.decode().isprintable()):
                    file.seek(-CHUNK_HEAD, io.SEEK_CUR)
                    break
                chunks.append((kind, b"" if kind == b"data" else file.read(length)))
                if length % 2 and file.read(1).strip(b"\0 "):  # some programs leave out the byte that pads a chunk
                    file.seek(-1, io.SEEK_CUR)
            self.chunks, self.trailer = chunks, file.read()
        if [kind for kind, _ in chunks].count(b"data") != 1:
            raise ValueError("it does not have one chunk of samples")
        if self.trailer and not length_of_samples:
            raise ValueError("its header gives no samples, as when a recording is broken off")

    def _tags(self) -> dict[str, str]:
        tags = {}
        for body in (body for kind, body in self.chunks if kind == b"LIST" and body.startswith(b"INFO")):
            at = len(b"INFO")
            while at + CHUNK_HEAD <= len(body):
                kind, length = struct.unpack_from(self.order + "4sI", body, at)
                at += CHUNK_HEAD
                if kind in TAGS:
                    tags[TAGS[kind]] = _text(body[at : at + length].rstrip(b"\0"))
                at += length + length % 2
        return tags

    def _without_padding(self, path: Path, recording: Recording, block_frames: int) -> Recording:
        """Return a recording without the frames that only fill its last block, as the `fact` chunk tells."""
        frames = len(recording.values)
        fact = dict(self.chunks).get(b"fact")
        (stated,) = struct.unpack_from(self.order + "I", fact) if fact else (frames,)
        # libsndfile reads up to two blocks too many, and writes a count that it has divided by the number of channels.
        if abs(frames - stated) >= 2 * block_frames or stated == frames // recording.channels:
            return recording
        if stated > frames:
            raise Unsupported(f"{path} ends in part of an ADPCM block, which we would lose; convert it to ordinary PCM")
        return recording._replace(values=recording.values[:stated])

    def write(self, path: Path, recording: Recording) -> None:
        sound = cast(Sound, recording.sound)
        frames = len(recording.values)
        is_companded = self.subtype in COMPANDED and recording.encoding.name == "int16"
        subtype = self.subtype if is_companded else self.subtypes[recording.encoding.name]
        endian = "LITTLE" if self.order == "<" else "BIG"
        samples = self._encode(recording, sound.rate, subtype, endian=endian, format="RAW").getvalue()
        renewed = {b"data": samples, b"fact": struct.pack(self.order + "I", min(frames, SEE_DS64))}
        if subtype != self.subtype:
            renewed[b"fmt "] = self._format_chunk(recording, sound)
        kept = self.chunks or self._new_chunks(sound)
        chunks = [(kind, renewed.get(kind, body)) for kind, body in kept if kind not in OF_THE_SAMPLES]

        size = len(b"WAVE") + sum(CHUNK_HEAD + len(body) + len(body) % 2 for _, body in chunks)
        is_rf64 = self.signature == b"RF64" or size >= SEE_DS64
        if is_rf64 and self.order != "<":
            raise Unsupported("a big-endian WAV file holds 4 GB at most; choose a narrower --dtype")
        if is_rf64:
            chunks.insert(0, (b"ds64", DS64.pack(size + CHUNK_HEAD + DS64.size, len(samples), frames, 0)))
        head = struct.Struct(self.order + "4sI")
        with path.open("wb") as file:
            file.write(head.pack(b"RF64", SEE_DS64) if is_rf64 else head.pack(self.signature, size))
            file.write(b"WAVE")
            for kind, body in chunks:
                length = SEE_DS64 if is_rf64 and kind == b"data" else len(body)
                file.writelines([head.pack(kind, length), body, bytes(len(body) % 2)])
            file.write(self.trailer)

    def _new_chunks(self, sound: Sound) -> list[tuple[bytes, bytes]]:
        texts = {kind: sound.tags[name].encode() + b"\0" for kind, name in TAGS.items() if name in sound.tags}
        items = [struct.pack("<4sI", kind, len(text)) + text + bytes(len(text) % 2) for kind, text in texts.items()]
        tags = [(b"LIST", b"INFO" + b"".join(items))] if items else []
        return [(b"fmt ", b""), *tags, (b"data", b"")]

    def _format_chunk(self, recording: Recording, sound: Sound) -> bytes:
        depth = recording.encoding.depth
        code = FLOATS if recording.encoding.is_float else INTEGERS
        frame_size = recording.channels * depth // 8
        sizes = recording.channels, sound.rate, sound.rate * frame_size, frame_size, depth
        if sound.speakers is None:
            return struct.pack(self.order + FORMAT_FIELDS, code, *sizes)
        extension = EXTENSION_SIZE, depth, sound.speakers, code, self.rest_of_guid
        return struct.pack(self.order + FORMAT_FIELDS + EXTENSION_FIELDS, EXTENSIBLE, *sizes, *extension)


def _text(encoded: bytes) -> str:
    """Return a tag's text. WAV names no character set, but accents in Windows' own are hardly ever valid UTF-8."""
    try:
        return encoded.decode()
    except UnicodeDecodeError:
        return encoded.decode("cp1252", "replace")


class Flac(_SoundFormat):
    name = "FLAC"
    subtypes = FLAC_SUBTYPES
    id3 = b""  # a tag that some programs put before the signature
    blocks: Sequence[tuple[int, bytes]] = ()  # of metadata: their kinds and bodies

    def read(self, path: Path) -> list[Recording]:
        with path.open("rb") as file:
            head = file.read(ID3_HEAD)
            length = sum(digit << (7 * place) for place, digit in enumerate(reversed(head[-4:])))
            self.id3 = head + file.read(length) if head.startswith(b"ID3") else b""
            file.seek(len(self.id3))
            self.blocks = self._read_blocks(file)
        # These eight bytes end in 3 bits of channels, 5 of depth and 36 of length.
        (fields,) = struct.unpack_from(">10xQ", dict(self.blocks)[STREAM_INFO])
        channels = (fields >> 41) % 8 + 1
        depth = (fields >> 36) % 32 + 1
        if f"int{depth}" not in self.subtypes:
            raise Unsupported(f"{path} has {depth} bits a sample, and we read FLAC of 8, 16 or 24; decode it to WAV")
        if not fields % (1 << 36):
            raise Unsupported(f"{path} does not give its length, as when written to a pipe; encode it again")

        tags = self._tags()
        speakers = int(tags.pop(SPEAKERS_TAG), 16) if SPEAKERS_TAG in tags else USUAL_SPEAKERS.get(channels)
        return [self._decode(path, speakers, tags)]

    def _read_blocks(self, file: BinaryIO) -> list[tuple[int, bytes]]:
        """Return the blocks of metadata, and leave the file at its first frame of sound."""
        if file.read(len(FLAC_SIGNATURE)) != FLAC_SIGNATURE:
            raise ValueError("it does not begin like one")
        blocks = []
        while len(head := file.read(BLOCK_HEAD)) == BLOCK_HEAD:
            blocks.append((head[0] & ~LAST_BLOCK, file.read(int.from_bytes(head[1:], "big"))))
            if head[0] & LAST_BLOCK:
                return blocks
        raise ValueError("its metadata has no end")

    def _tags(self) -> dict[str, str]:
        """Return the Vorbis comments: after the encoder's name and a count, texts of the form NAME=value."""
        comments = io.BytesIO(dict(self.blocks).get(COMMENTS, b""))
        comments.read(int.from_bytes(comments.read(COUNT.size), "little") + COUNT.size)
        tags: dict[str, str] = {}
        while length := comments.read(COUNT.size):
            name, _, value = comments.read(int.from_bytes(length, "little")).decode(errors="replace").partition("=")
            name = name.upper()
            tags[name] = f"{tags[name]}; {value}" if name in tags else value
        return tags

    def convert(self, recording: Recording, wanted: Encoding | None) -> Recording:
        recording = super().convert(recording, wanted)
        rate = cast(Sound, recording.sound).rate
        if (rate if rate % 10 else rate // 10) > HIGHEST_RATE:
            rates = f"up to {HIGHEST_RATE} Hz, or ten times any such rate"
            raise Unsupported(f"we write FLAC at {rates}, and not at {rate}; write a WAV file")
        if recording.channels > MOST_CHANNELS or not recording.values.size:
            raise Unsupported(f"FLAC holds {MOST_CHANNELS} channels at most, and one sample at least; write a WAV file")
        return recording

    def write(self, path: Path, recording: Recording) -> None:
        sound = cast(Sound, recording.sound)
        fresh = self._encode(recording, sound.rate, self.subtypes[recording.encoding.name], format=self.name)
        kept = self.blocks or [(COMMENTS, self._new_comments(sound, recording.channels))]
        # A seek table holds offsets into the old frames. Players do without one.
        blocks = self._read_blocks(fresh)[:1] + [block for block in kept if block[0] not in (STREAM_INFO, SEEK_TABLE)]
        with path.open("wb") as file:
            file.write(self.id3 + FLAC_SIGNATURE)
            for number, (kind, body) in enumerate(blocks, start=1):
                flag = LAST_BLOCK if number == len(blocks) else 0
                file.write(bytes([kind | flag]) + len(body).to_bytes(BLOCK_HEAD - 1, "big") + body)
            file.write(fresh.read())

    def _new_comments(self, sound: Sound, channels: int) -> bytes:
        tags = dict(sound.tags)
        if sound.speakers is not None or channels in USUAL_SPEAKERS:  # a mask of 0 says that channels are not speakers
            tags[SPEAKERS_TAG] = f"0x{sound.speakers or 0:04X}"
        texts = [f"{name}={value}".encode() for name, value in tags.items()]
        listed = b"".join(COUNT.pack(len(text)) + text for text in texts)
        return COUNT.pack(0) + COUNT.pack(len(texts)) + listed  # the encoder's name is empty
