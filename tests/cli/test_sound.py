"""WAV and FLAC. SciPy reads WAV independently, and FLAC's checksum of its samples stands in for a decoder."""

import hashlib
import struct
from pathlib import Path

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import wavfile

import fastnmm as nm

pytestmark = pytest.mark.filterwarnings("ignore::scipy.io.wavfile.WavFileWarning")


def tone(rng, channels=2):
    return (0.7 * np.sin(np.arange(4001) / 20)[:, None] + 0.05 * rng.standard_normal((4001, channels))).clip(-1, 0.999)


def chunk(kind, body):
    return struct.pack("<4sI", kind, len(body)) + body + bytes(len(body) % 2)


def samples(name):
    return soundfile.read(name, always_2d=True)[0]


@pytest.mark.parametrize(
    ("subtype", "bits"), [("PCM_U8", 8), ("PCM_16", 16), ("PCM_24", 24), ("PCM_32", 32), ("FLOAT", 1)]
)
@pytest.mark.parametrize("channels", [1, 2])
def test_denoise_wav(run, rng, subtype, bits, channels):
    soundfile.write("x.wav", tone(rng, channels), 22050, subtype)
    assert np.mean(run("denoise x.wav y.wav")["sigma"]) == pytest.approx(0.05 * 2 ** (bits - 1), rel=0.25)
    run("denoise x.wav float.wav --dtype float64")
    expected = nm.denoise(samples("x.wav"), channel_axis=1)
    assert (soundfile.info("y.wav").subtype, soundfile.info("y.wav").samplerate) == (subtype, 22050)
    assert_allclose(wavfile.read("float.wav")[1].reshape(-1, channels), expected, atol=1e-4)
    assert_allclose(samples("y.wav"), expected, atol=1e-4 + (bits > 1) * 2.0**-bits)


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"])
@pytest.mark.parametrize("options", [{}, {"format": "WAVEX"}, {"format": "RF64"}, {"endian": "BIG"}])
def test_wav_round_trip(run, rng, subtype, options):
    soundfile.write("x.wav", tone(rng, 3), 8000, subtype, **options)
    run("denoise x.wav y.wav --sigma 0")
    assert wavfile.read("y.wav")[0] == 8000
    assert_array_equal(wavfile.read("y.wav")[1], wavfile.read("x.wav")[1], strict=True)
    assert soundfile.info("y.wav").format == soundfile.info("x.wav").format


@pytest.mark.parametrize(("subtype", "written"), [("ULAW", "ULAW"), ("ALAW", "ALAW"), ("IMA_ADPCM", "PCM_16")])
def test_compressed_wav_loses_nothing_more(run, rng, subtype, written):
    soundfile.write("x.wav", tone(rng), 8000, subtype)
    run("denoise x.wav y.wav --sigma 0")
    assert_array_equal(samples("y.wav"), samples("x.wav"))
    assert soundfile.info("y.wav").subtype == written


def test_wav_keeps_its_speakers_and_its_chunks(run, rng):
    x = (32768 * tone(rng, 4)).astype("<i2")
    speakers = 0x603  # front and side, which is not the default for four
    guid = bytes.fromhex("0100000000001000800000aa00389b71")
    described = chunk(b"fmt ", struct.pack("<HHIIHHHHI", 0xFFFE, 4, 8000, 64000, 8, 16, 22, 16, speakers) + guid)
    names = chunk(b"INAM", "Café\0".encode("cp1252")) + chunk(b"IART", "Dvořák\0".encode())
    before = chunk(b"bext", b"odd") + chunk(b"LIST", b"INFO" + names)
    after = chunk(b"cue ", bytes(4))
    original = chunk(b"RIFF", b"WAVE" + described + before + chunk(b"data", x.tobytes()) + after) + b"TAG and more"
    Path("x.wav").write_bytes(original)

    run("denoise x.wav y.wav")
    result = nm.denoise(x, channel_axis=1).round().astype("<i2")
    assert Path("y.wav").read_bytes() == original.replace(x.tobytes(), result.tobytes())

    run("denoise x.wav float.wav --sigma 0 --dtype float32")
    assert_array_equal(wavfile.read("float.wav")[1], x / 32768)
    assert before in Path("float.wav").read_bytes()

    run("denoise x.wav y.flac --sigma 0")
    run("denoise y.flac back.wav --sigma 0")
    for name in "y.flac", "back.wav":
        with soundfile.SoundFile(name) as file:
            assert (file.title, file.artist) == ("Café", "Dvořák")
    assert_array_equal(wavfile.read("back.wav")[1], x)
    for name in "float.wav", "back.wav":
        assert struct.unpack_from("<I", Path(name).read_bytes(), 40) == (speakers,)


def test_a_wav_file_from_a_pipe(run, rng):
    soundfile.write("x.wav", tone(rng), 8000)
    whole = Path("x.wav").read_bytes()
    unknown = b"\xff" * 4
    Path("piped.wav").write_bytes(whole[:4] + unknown + whole[8:40] + unknown + whole[44:])
    run("denoise piped.wav y.wav --sigma 0")
    assert Path("y.wav").read_bytes() == whole
    Path("broken.wav").write_bytes(whole[:40] + bytes(4) + whole[44:])
    assert "broken off" in run.fails("denoise broken.wav y.wav")


@pytest.mark.parametrize(("subtype", "bits"), [("PCM_S8", 8), ("PCM_16", 16), ("PCM_24", 24)])
def test_flac(run, rng, subtype, bits):
    x = (2 ** (bits - 1) * tone(rng)).astype("<i4")
    soundfile.write("x.flac", x << (32 - bits), 44100, subtype)
    whole = Path("x.flac").read_bytes()
    application = b"\x02\0\0\x08testdata"
    seek_table = b"\x03\0\0\x12" + bytes(18)
    id3 = b"ID3\3\0\0\0\0\1\0" + bytes(128)
    Path("x.flac").write_bytes(id3 + whole[:42] + application + seek_table + whole[42:])

    run("denoise x.flac y.flac --sigma 0")
    assert Path("y.flac").read_bytes() == Path("x.flac").read_bytes().replace(seek_table, b"")
    run("denoise x.flac y.flac")
    result = Path("y.flac").read_bytes().removeprefix(id3)
    expected = nm.denoise(x.astype("i4" if bits > 16 else "i2"), channel_axis=1).round().astype("<i4")
    assert result[26:42] == hashlib.md5(expected[..., None].view("u1")[..., : bits // 8].tobytes()).digest()
    assert result[42:].startswith(application)


def test_flac_needs_a_dtype_for_floats(run, rng):
    soundfile.write("x.wav", tone(rng), 8000, "FLOAT")
    assert "int24" in run.fails("denoise x.wav y.flac")
    run("denoise x.wav y.flac --sigma 0 --dtype int24")
    assert_allclose(samples("y.flac"), samples("x.wav"), atol=2.0**-24)


@pytest.mark.parametrize(("name", "kind"), [("x.wav", "WAV"), ("x.wav", "RF64"), ("x.flac", "FLAC")])
def test_truncated_sound_is_refused(run, rng, name, kind):
    soundfile.write(name, np.tile(tone(rng), (4, 1)), 8000, format=kind)
    whole = Path(name).read_bytes()
    for length in np.linspace(0, 0.99 * len(whole), 23).astype(int):
        Path(name).write_bytes(whole[:length])
        assert "truncated" in run.fails(f"denoise {name} out.npy")


def test_an_absurd_flac_file_is_refused(run, rng):
    soundfile.write("x.flac", tone(rng), 8000)
    whole = Path("x.flac").read_bytes()
    Path("x.flac").write_bytes(whole[:22] + b"\xff" * 4 + whole[26:])  # the number of frames
    assert "is 500,000,000" in run.fails("denoise x.flac y.flac")
    Path("x.flac").write_bytes(whole[:22] + bytes(4) + whole[26:])
    assert "does not give its length" in run.fails("denoise x.flac y.flac")


def write_wav(name, x, code=1, bits=16, valid_bits=None, speakers=0):
    """With `valid_bits`, the file has the extensible format."""
    size = x.itemsize * x.shape[1]
    described = struct.pack("<HHIIHH", 0xFFFE if valid_bits else code, x.shape[1], 8000, 8000 * size, size, bits)
    if valid_bits:
        described += struct.pack("<HHII", 22, valid_bits, speakers, code) + bytes.fromhex("00001000800000aa00389b71")
    Path(name).write_bytes(chunk(b"RIFF", b"WAVE" + chunk(b"fmt ", described) + chunk(b"data", x.tobytes())))


@pytest.mark.parametrize(("dtype", "bits", "valid_bits"), [("<i4", 32, 24), ("<i2", 16, 12), ("<i2", 12, None)])
def test_padding_bits_stay_zero(run, rng, dtype, bits, valid_bits):
    depth = 8 * np.dtype(dtype).itemsize
    step = 1 << (depth - (valid_bits or bits))
    x = (2 ** (depth - 1) * (1.5 * tone(rng)).clip(-1, 1 - 1e-9) // step * step).astype(dtype)  # as loud as can be
    write_wav("x.wav", x, bits=bits, valid_bits=valid_bits)
    run("denoise x.wav y.wav")
    result = wavfile.read("y.wav")[1]
    assert not (result % step).any()
    assert_allclose(result, nm.denoise(x, channel_axis=1).clip(x.min(), x.max()), atol=step / 2)
    assert Path("y.wav").read_bytes()[: -x.nbytes] == Path("x.wav").read_bytes()[: -x.nbytes]

    write_wav("x.wav", x + 1, bits=bits, valid_bits=valid_bits)  # the header is wrong, and no bit may be lost
    run("denoise x.wav y.wav --sigma 0")
    assert Path("y.wav").read_bytes() == Path("x.wav").read_bytes()


@pytest.mark.parametrize("subtype", ["IMA_ADPCM", "MS_ADPCM", "GSM610"])
def test_the_last_block_of_compressed_sound_adds_no_frames(run, rng, subtype):
    soundfile.write("x.wav", tone(rng, 1), 8000, subtype)
    whole = Path("x.wav").read_bytes()
    at = whole.index(b"fact")
    Path("x.wav").write_bytes(whole[:at] + chunk(b"fact", struct.pack("<I", 4001)) + whole[at + 12 :])
    run("denoise x.wav y.wav --sigma 0")
    assert len(samples("x.wav")) > 4001
    assert_array_equal(wavfile.read("y.wav")[1] / 32768, samples("x.wav")[:4001, 0])


@pytest.mark.parametrize(("channels", "speakers"), [(3, 0x7), (4, 0x33), (6, 0x60F), (8, 0x63F)])
def test_flacs_usual_speakers_reach_a_wav_file(run, rng, channels, speakers):
    soundfile.write("x.flac", tone(rng, channels), 8000)
    run("denoise x.flac y.wav --sigma 0")
    assert struct.unpack_from("<I", Path("y.wav").read_bytes(), 40) == (speakers,)
    assert_array_equal(wavfile.read("y.wav")[1] / 32768, samples("x.flac"))


def test_channels_that_are_not_speakers_do_not_become_them(run, rng):
    soundfile.write("x.wav", tone(rng, 6), 8000)
    run("denoise x.wav y.flac --sigma 0")
    assert b"CHANNEL_MASK=0x0000" in Path("y.flac").read_bytes()


@pytest.mark.parametrize("bits", [12, 20, 32])
def test_flac_of_another_depth_is_named(run, rng, bits):
    soundfile.write("x.flac", tone(rng), 8000)
    whole = Path("x.flac").read_bytes()
    fields = int.from_bytes(whole[20:22]) & ~0x1F0 | (bits - 1) << 4
    Path("x.flac").write_bytes(whole[:20] + fields.to_bytes(2) + whole[22:])
    assert f"has {bits} bits a sample" in run.fails("denoise x.flac y.wav")


def test_a_rate_that_we_cannot_write_as_flac_is_named(run, rng):
    for rate in 65_536, 97_656, 655_360:
        soundfile.write("x.wav", tone(rng), rate)
        assert f"not at {rate}; write a WAV" in run.fails("denoise x.wav y.flac")
    for rate in 65_535, 97_650, 655_350:
        soundfile.write("x.wav", tone(rng), rate)
        run("denoise x.wav y.flac --sigma 0")
        assert soundfile.info("y.flac").samplerate == rate


@pytest.mark.parametrize(("dtype", "code", "bits"), [("<i2", 0x55, 16), ("<i8", 1, 64), ("<i4", 1, 24), ("<f2", 3, 16)])
def test_an_unknown_wav_encoding_is_named(run, dtype, code, bits):
    write_wav("x.wav", np.ones((100, 2), dtype), code, bits)
    assert f"encoding {code:#06x}, with {bits} bits" in run.fails("denoise x.wav y.wav")


def test_a_last_block_that_libsndfile_would_drop_is_named(run, rng):
    soundfile.write("x.wav", tone(rng, 1)[:3700], 8000, "MS_ADPCM")
    whole = Path("x.wav").read_bytes()
    at = whole.index(b"data")
    Path("x.wav").write_bytes(whole[:at] + chunk(b"data", whole[at + 8 : -100]))
    assert "part of an ADPCM block" in run.fails("denoise x.wav y.wav")
