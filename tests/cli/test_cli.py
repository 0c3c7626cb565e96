import os
import signal
import subprocess
import sys
import time

import imagecodecs
import numpy as np
import pytest
import pywt
import soundfile
import tifffile
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import fastnmm as nm
from fastnmm._cli import arrays, main
from tests import naive
from tests.conftest import sparse

PICTURE = pywt.data.camera()[100:164, 200:280].astype(float)


def picture(rng, dtype, pages=(), channels=()):
    top = np.iinfo(dtype).max if np.dtype(dtype).kind == "u" else 1
    truth = PICTURE.reshape(64, 80, *(1,) * len(channels))
    return (top / 255 * (truth + 20 * rng.standard_normal((*pages, 64, 80, *channels))).clip(0, 255)).astype(dtype)


def like(x, estimate):
    return (
        estimate.astype(x.dtype)
        if x.dtype.kind == "f"
        else estimate.round().clip(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max).astype(x.dtype)
    )


def test_shrink(run, rng):
    np.save("z.npy", z := sparse(rng, 5000))
    threshold, sure = naive.sure_threshold(z, 1)
    assert run("shrink z.npy z.npy --sigma 1") == {
        "sigma": 1,
        "threshold": threshold,
        "sure": pytest.approx(sure),
        "kept": np.sum(np.abs(z) > threshold),
        "size": 5000,
    }
    assert_array_equal(np.load("z.npy"), naive.soft_threshold(z, threshold))


@pytest.mark.parametrize("source", ["z.npy", "z.zarr", "old.zarr", "group.zarr/z"])
@pytest.mark.parametrize("target", ["out.npy", "out.zarr"])
def test_shrink_between_formats(run, rng, source, target):
    z = np.asfortranarray(10 * sparse(rng, 300, 7)).astype(">i2")
    np.save("z.npy", z)
    zarr.create_array("z.zarr", data=z, chunks=(64, 3), attributes={"unit": "K"})
    zarr.create_array("old.zarr", data=z, chunks=(64, 3), zarr_format=2)
    zarr.open_group("group.zarr").create_array("z", data=z)
    sigma = nm.estimate_sigma(z, axis=0, keepdims=True)
    for _ in range(2):  # the second replaces the first
        figures = run(f"shrink {source} {target} --estimate-sigma --axis 0 --workers 2")
    stored = np.load(target) if target == "out.npy" else zarr.open(target)[...]
    assert_array_equal(stored, nm.sure_shrink(z, sigma, axis=0), strict=True)
    assert (figures["sigma"], figures["kept"]) == (sigma[0].tolist(), np.count_nonzero(stored))
    if (source, target) == ("z.zarr", "out.zarr"):
        assert (zarr.open(target).chunks, dict(zarr.open(target).attrs)) == ((64, 3), {"unit": "K"})


def test_bad_input_gets_one_line_and_changes_nothing(run, tmp_path):
    np.save("z.npy", [1.0, 2.0])
    np.save("out.npy", [7.0])
    np.save("nan.npy", [1.0, np.nan])
    np.save("objects.npy", np.array([{}]))
    np.save("rgb.npy", np.ones((9, 9, 3)))
    zarr.open_group("group.zarr").create_array("inner", data=np.ones(3))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "z.npy").read_bytes()[:-3])
    for name in "text.npy", "text.tif", "text.png", "text.wav":
        (tmp_path / name).write_text("1, 2, 3\n" * 20)
    for line, message in {
        "shrink z.npy out.npy": "--sigma --estimate-sigma",
        "shrink z.npy out.npy --sigma -1": "sigma must",
        "shrink z.npy out.npy --sigma 1 --axis 3": "axis 3",
        "shrink z.npy out.npy --sigma 1 --workers 0": "workers",
        "shrink z.npy out.csv --sigma 1": ".npy, .zarr",
        "shrink z.npy nowhere/out.npy --sigma 1": "no folder",
        "shrink z.npy group.zarr --sigma 1": "will not replace",
        "shrink group.zarr out.npy --sigma 1": "inner",
        "shrink absent.npy out.npy --sigma 1": "No such file",
        "shrink nan.npy out.npy --sigma 1": "index 1",
        "shrink cut.npy out.npy --sigma 1": "truncated",
        "shrink text.npy out.npy --sigma 1": "cannot read text.npy",
        "shrink objects.npy out.npy --sigma 1": "objects",
        "maxima 2.5": "whole number",
        "denoise z.jpg out.npy": ".tif",
        "denoise text.tif out.npy": "cannot read text.tif",
        "denoise text.png out.npy": "cannot read text.png",
        "denoise text.wav out.npy": "cannot read text.wav",
        "denoise rgb.npy out.npy": "--channel-axis 2 if it holds channels, --axes 0 1",
        "denoise rgb.npy out.png --channel-axis 2": "--dtype",
        "denoise z.npy out.wav": "sample rate",
        "denoise z.npy out.tif": "not a picture",
        "denoise nan.npy out.npy --dtype uint8": "gaps",
        "denoise text.png out.npy --plot text.png": "--plot",
    }.items():
        assert message in run.fails(line)


def test_a_missing_extra_is_named(run, monkeypatch):
    tifffile.imwrite("x.tif", PICTURE)
    monkeypatch.setitem(sys.modules, "tifffile", None)
    assert "'io' extra" in run.fails("denoise x.tif y.npy")


@pytest.mark.parametrize("target", ["out.npy", "out.zarr"])
def test_an_interrupt_keeps_the_earlier_output(run, rng, monkeypatch, target):
    np.save("x.npy", picture(rng, np.uint8))
    run(f"denoise x.npy {target}")

    def interrupted(*arguments):
        really(*arguments)
        raise KeyboardInterrupt

    really = arrays.write
    monkeypatch.setattr(arrays, "write", interrupted)
    assert "interrupted" in run.fails(f"denoise x.npy {target} --sigma 3")


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_a_terminated_run_leaves_nothing(tmp_path):
    zarr.create_array(tmp_path / "x.zarr", shape=(10**11,), chunks=(10**7,), dtype="f4")
    with subprocess.Popen(
        [sys.executable, "-m", "fastnmm", "shrink", "x.zarr", "y.zarr", "--sigma", "1"], cwd=tmp_path
    ) as process:
        while not list(tmp_path.glob(".*")) and process.poll() is None:
            time.sleep(0.05)
        time.sleep(0.2)
        process.send_signal(signal.SIGTERM)
    assert (process.returncode, os.listdir(tmp_path)) == (130, ["x.zarr"])


def test_maxima(run, capsys):
    figures = run("maxima 1e4 --size 2 --seed 3 --absolute")
    assert figures["maxima"] == nm.gaussian_max(1e4, size=2, rng=3, absolute=True).tolist()
    assert (figures["mean"], figures["bound"]) == (nm.max_distribution(1e4, absolute=True).mean(), nm.max_bound(2e4))
    assert main(["maxima", "1000", "--size", "20"]) == 0
    assert "mean       3.241436\nbound      3.716922" in capsys.readouterr().out


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
@pytest.mark.parametrize("suffix", ["npy", "zarr"])
def test_denoise_arrays(run, rng, dtype, suffix):
    x = picture(rng, dtype, (5,))
    np.save("x.npy", x)
    zarr.create_array("x.zarr", data=x, chunks=(2, 30, 30))
    assert len(run(f"denoise x.{suffix} y.{suffix} --axes 1 2 --method bayes")["sigma"]) == 5
    stored = np.load("y.npy") if suffix == "npy" else zarr.open("y.zarr")[...]
    assert_array_equal(stored, like(x, nm.denoise(x, axes=(1, 2), method="bayes")), strict=True)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channels", [(), (2,), (3,), (4,)])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_denoise_png(run, rng, tmp_path, dtype, channels, suffix):
    x = picture(rng, dtype, (), channels)
    imagecodecs.imwrite("x.png", x)
    run(f"denoise x.png y.{suffix}")
    expected, colours = x.copy(), np.s_[..., : 1 + 2 * (channels[0] > 2)] if channels else ...
    expected[colours] = like(x, nm.denoise(x[colours], channel_axis=2 if channels else None))
    assert_array_equal(imagecodecs.imread(f"y.{suffix}"), expected, strict=True)


def test_pictures_as_pillow_saves_them(run, rng):
    image = Image.fromarray(picture(rng, np.uint8, (), (3,)))
    for name, saved in ("palette.png", image.quantize()), ("palette.tif", image.quantize()), ("x.png", image):
        saved.save(name, dpi=(300, 300))
        run(f"denoise {name} y-{name} --plot plot.png")
        with Image.open(f"y-{name}") as result, Image.open("plot.png") as plot:
            x = np.array(saved.convert("RGB"))
            assert_array_equal(result, like(x, nm.denoise(x, channel_axis=2)))
            assert_allclose(np.float64(result.info["dpi"]), 300, rtol=1e-4)
            assert plot.width > 2 * plot.height
    image.save("moving.png", save_all=True, append_images=[image.rotate(180)])
    assert "animated" in run.fails("denoise moving.png y.png")


@pytest.mark.parametrize(
    ("dtype", "pages", "channels", "options"),
    [
        (np.uint16, (), (), {"compression": "lzw"}),
        (np.float32, (3,), (), {"photometric": "minisblack"}),
        (np.uint16, (2,), (3,), {"compression": "zlib", "byteorder": ">"}),
        (np.uint8, (), (), {"photometric": "miniswhite", "tile": (32, 32)}),
        (np.uint16, (2, 5), (), {"imagej": True, "metadata": {"axes": "TZYX", "spacing": 0.7, "unit": "um"}}),
        (np.uint16, (5,), (), {"ome": True, "metadata": {"axes": "ZYX", "PhysicalSizeZ": 0.7}}),
    ],
)
def test_denoise_tiff(run, rng, dtype, pages, channels, options):
    x = picture(rng, dtype, pages, channels)
    tifffile.imwrite("x.tif", x, resolution=(72.5, 300), resolutionunit="centimeter", **options)
    run("denoise x.tif y.TIFF")
    expected = nm.denoise(x, axes=(len(pages), len(pages) + 1), channel_axis=-1 if channels else None)
    with tifffile.TiffFile("x.tif") as before, tifffile.TiffFile("y.TIFF") as after:
        assert_array_equal(after.asarray(), like(x, expected), strict=True)
        for name in "resolution", "resolutionunit", "compression", "photometric":
            assert getattr(after.pages[0], name) == getattr(before.pages[0], name)
        assert (after.series[0].axes, after.imagej_metadata) == (before.series[0].axes, before.imagej_metadata)
        assert ('PhysicalSizeZ="0.7"' in (after.ome_metadata or "")) == before.is_ome


def test_tiff_pages_channels_and_conversions(run, rng):
    x = picture(rng, np.uint16, (6,))
    for page in x:
        tifffile.imwrite("pages.tif", page, append=True)
    run("denoise pages.tif y.tif --axes 0 1 2 --dtype float32")
    assert_array_equal(tifffile.imread("y.tif"), nm.denoise(x), strict=True)
    assert "one page" in run.fails("denoise pages.tif y.png --dtype uint8")
    tifffile.imwrite("pages.tif", x[0, :9], append=True)
    assert "different sizes" in run.fails("denoise pages.tif y.tif")

    tifffile.imwrite("planes.tif", x[:4], photometric="rgb", planarconfig="separate", extrasamples=["unassalpha"])
    run("denoise planes.tif y.png")
    assert_array_equal(
        np.moveaxis(imagecodecs.imread("y.png"), 2, 0), [*like(x, nm.denoise(x[:3], channel_axis=0)), x[3]]
    )

    tifffile.imwrite("float.tif", np.float32(x[0]))
    assert "--dtype" in run.fails("denoise float.tif y.png")
    run("denoise float.tif y.png --dtype uint16")
    assert_array_equal(imagecodecs.imread("y.png"), like(x, nm.denoise(x[0])))


@pytest.mark.parametrize(
    ("subtype", "bits"), [("PCM_U8", 8), ("PCM_16", 16), ("PCM_24", 24), ("PCM_32", 32), ("FLOAT", 1)]
)
@pytest.mark.parametrize("channels", [1, 2])
def test_denoise_wav(run, rng, subtype, bits, channels):
    tone = np.sin(np.arange(4000) / 20)[:, None]
    soundfile.write("x.wav", (tone + 0.05 * rng.standard_normal((4000, channels))).clip(-1, 0.999), 22050, subtype)
    assert np.mean(run("denoise x.wav y.wav")["sigma"]) == pytest.approx(0.05 * 2 ** (bits - 1), rel=0.25)
    run("denoise x.wav float.wav --dtype float64")
    expected = nm.denoise(soundfile.read("x.wav", always_2d=True)[0], channel_axis=1)
    assert (soundfile.info("y.wav").subtype, soundfile.info("y.wav").samplerate) == (subtype, 22050)
    assert_allclose(soundfile.read("float.wav", always_2d=True)[0], expected, atol=1e-4)
    limited = expected if bits == 1 else expected.clip(-1, 1 - 2.0 ** (1 - bits))
    assert_allclose(soundfile.read("y.wav", always_2d=True)[0], limited, atol=1e-4 + (bits > 1) * 2.0**-bits)


@pytest.mark.parametrize("name", ["plain.tif", "lzw.tif", "imagej.tif", "pillow.tif", "x.png", "x.wav"])
def test_a_truncated_file_is_refused(run, rng, tmp_path, name):
    x = picture(rng, np.uint8, (5,))
    tifffile.imwrite("plain.tif", x, metadata=None)
    tifffile.imwrite("lzw.tif", x, compression="lzw")
    tifffile.imwrite("imagej.tif", x, imagej=True)
    Image.fromarray(x[0]).save("pillow.tif", save_all=True, append_images=[Image.fromarray(page) for page in x[1:]])
    imagecodecs.imwrite("x.png", x[0])
    soundfile.write("x.wav", x.ravel() / 256, 8000)
    whole = (tmp_path / name).read_bytes()
    for length in np.linspace(0, 0.99 * len(whole), 23).astype(int):
        (tmp_path / name).write_bytes(whole[:length])
        assert "truncated" in run.fails(f"denoise {name} out.npy")
