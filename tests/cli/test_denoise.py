"""The flags of `fastnmm denoise`, rounding, and whole folders."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import soundfile
import tifffile
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import fastnmm as nm
from fastnmm._cli import main
from tests.cli.samples import PICTURE, denoised, picture, rms
from tests.denoise import scenes


@pytest.mark.parametrize(
    "line", ["--sigma 9 x.npy y.npy", "x.npy --sigma 9 y.npy", "x.npy y.npy --sigma=9", "x.npy --sig 9 y.npy"]
)
def test_flags_may_come_anywhere(run, rng, line):
    x = picture(rng, np.uint8)
    np.save("x.npy", x)
    run(f"denoise {line} --method bayes")
    assert_array_equal(np.load("y.npy"), denoised(x, 9, method="bayes"))


def test_a_sigma_for_each_channel(run, rng):
    x = picture(rng, np.uint8, (), (3,))
    Image.fromarray(x).save("x.png")
    assert run("denoise --sigma 20 0 1e1 x.png y.png")["sigma"] == [20, 0, 10]
    assert_array_equal(Image.open("y.png"), denoised(x, [20, 0, 10], channel_axis=2))
    assert "sigma" in run.fails("denoise x.png y.png --sigma 20 10")


def test_the_noise_that_was_found_is_printed(run, rng, capsys):
    x = 100 + 3.0 * rng.poisson(np.linspace(1, 40, 256), (256, 256))
    np.save("x.npy", x)
    found = nm.fit_denoiser(x).noise
    noise = run("denoise x.npy y.npy")["noise"]
    assert (noise["model"], noise["gain"]) == ("poisson-gaussian", found.gain)
    assert run("denoise x.npy y.npy --noise gaussian")["noise"]["model"] == "gaussian"
    for output in "y.npy", "folder/":
        assert main(["denoise", "x.npy", output]) == 0
        assert str(found) in capsys.readouterr().out


def test_a_stretch_of_silence_as_the_noise_sample(run, rng):
    noise = 0.01 * np.apply_along_axis(np.convolve, 0, rng.standard_normal((12_000, 2)), np.ones(3))
    soundfile.write("x.wav", 0.5 * np.sin(np.arange(8000) / 30)[:, None] + noise[:8000], 8000, "PCM_16")
    soundfile.write("silence.flac", noise[8000:], 8000, "PCM_24")
    soundfile.write("fast.wav", noise[8000:], 16000)
    run("denoise x.wav y.wav --noise-sample silence.flac")
    expected = nm.denoise(soundfile.read("x.wav")[0], channel_axis=1, noise_sample=noise[8000:])
    assert_allclose(soundfile.read("y.wav")[0], expected, atol=1e-4)
    assert "16000 Hz" in run.fails("denoise x.wav y.wav --noise-sample fast.wav")


@pytest.mark.parametrize("sample", ["dark.png", "darks.tif", "dark.npy", "darks.npy"])
def test_a_dark_frame_as_the_noise_sample(run, rng, sample):
    x = picture(rng, np.uint8, (2, 3))
    darks = (128 + np.reshape([10, 20, 30], (3, 1, 1)) * rng.standard_normal((2, 3, 50, 60))).clip(0, 255).astype("u1")
    tifffile.imwrite("x.tif", x, photometric="rgb", planarconfig="separate")
    tifffile.imwrite("darks.tif", darks, photometric="rgb", planarconfig="separate")
    Image.fromarray(darks[0].transpose(1, 2, 0)).save("dark.png")
    np.save("dark.npy", darks[0])
    np.save("darks.npy", darks)
    run(f"denoise x.tif y.npy --noise-sample {sample}")
    assert_array_equal(np.load("y.npy"), denoised(x, axes=(2, 3), channel_axis=1, noise_sample=darks[0]))


def test_axes_by_name(run, rng):
    x = picture(rng, np.uint8, (6, 2))
    tifffile.imwrite("x.tif", x, imagej=True, metadata={"axes": "TCYX"})
    zarr.create_array("x.zarr", data=x, dimension_names=("time", "band", "y", "x"))
    expected = denoised(x, axes=(0, 2, 3), channel_axis=1)
    for line in (
        "x.tif y.npy --axes TYX",
        "x.tif y.npy --axes t 2 -1",
        "x.zarr y.npy --axes time y x --channel-axis band",
    ):
        run(f"denoise {line}")
        assert_array_equal(np.load("y.npy"), expected)
    assert "T (0), C (1), Y (2), X (3)" in run.fails("denoise x.tif y.npy --axes Z")
    assert "names 2" in run.fails("denoise x.tif y.npy --channel-axis TC")


def test_plot(run, rng):
    Image.fromarray(picture(rng, np.uint8, (), (3,))).save("x.png")
    run("denoise x.png y.png --plot plot.png")
    with Image.open("plot.png") as plot:
        assert plot.width > 2 * plot.height


@pytest.mark.parametrize("dtype", [np.uint8, np.int64])
@pytest.mark.parametrize("target", ["npy", "zarr", "tif"])
def test_faint_counts_become_floats(run, rng, dtype, target):
    x = rng.poisson(0.1 * PICTURE / PICTURE.mean()).astype(dtype)
    write, read = {
        "npy": (np.save, np.load),
        "zarr": (zarr.save, zarr.load),
        "tif": (tifffile.imwrite, tifffile.imread),
    }[target]
    write(f"x.{target}", x)
    assert "written as float32" in run(f"denoise x.{target} y.{target} --noise poisson")["note"]
    assert_allclose(read(f"y.{target}"), nm.denoise(x, noise="poisson").astype("f4"), atol=1e-6, strict=True)


def test_a_format_without_floats_names_one_with_them(run, rng):
    Image.fromarray(rng.poisson(0.1, (64, 64)).astype("u1")).save("x.png")
    assert "write .npy or a TIFF" in run.fails("denoise x.png y.png --noise poisson")
    assert run("denoise x.png y.png --noise poisson --dtype uint8")["dtype"] == "uint8"


def test_a_faint_background_or_channel_is_not_rounded_away(run, rng):
    stars = np.full((128, 128), 0.2)
    stars[8::32, 8::32] = 200
    np.save("stars.npy", rng.poisson(stars).astype("u1"))
    np.save("two.npy", rng.poisson([PICTURE * 20, PICTURE / 1000]).astype("u2"))
    assert run("denoise stars.npy y.npy --noise poisson")["dtype"] == "float32"
    assert run("denoise two.npy y.npy --noise poisson --channel-axis 0")["dtype"] == "float32"


@pytest.mark.parametrize(("dtype", "level"), [("u1", 100), ("f2", 1500)])
def test_noise_below_a_step(run, rng, dtype, level):
    truth = level + 50 * np.outer(np.sin(np.arange(128) / 30), np.cos(np.arange(128) / 40))
    x = np.rint(truth + 0.3 * rng.standard_normal(truth.shape)).astype(dtype)
    np.save("x.npy", x)
    assert run("denoise x.npy y.npy")["dtype"] == "float32"
    assert rms(np.load("y.npy") - truth) < 0.25  # which rounding alone would exceed
    if dtype == "u1":
        assert "lost much of the gain" in run("denoise x.npy y.png")["note"]
        Image.fromarray(np.dstack([x, x.T, x[::-1]])).save("colour.tif")
        assert run("denoise colour.tif y.tif")["dtype"] == "uint8"


def test_ordinary_noise_keeps_its_dtype(run, rng):
    np.save("flat.npy", rng.integers(256, size=(64, 64), dtype="u1"))
    np.save("picture.npy", (PICTURE + 2 * rng.standard_normal(PICTURE.shape)).clip(0, 255).astype("u1"))
    for name in "flat.npy", "picture.npy":
        assert "note" not in run(f"denoise {name} y.png")
    one_silent_channel = np.outer(np.sin(np.arange(8000) / 30), [9000, 0]) + rng.standard_normal((8000, 2)) * [99, 1]
    soundfile.write("x.flac", one_silent_channel.round().astype("i2"), 8000)
    assert "note" not in run("denoise x.flac y.flac")


def test_values_that_a_dtype_cannot_hold(run, rng):
    np.save("large.npy", 1e6 * picture(rng, np.float32))
    np.save("times.npy", 2**60 + np.arange(100))
    assert "65504" in run.fails("denoise large.npy y.npy --dtype float16")
    assert "lose digits" in run.fails("denoise times.npy times.npy --sigma 0")
    np.save("x.npy", [-1e30, 0.4, 1e30])
    run("denoise x.npy y.npy --sigma 0 --dtype int64")
    assert np.load("y.npy").tolist() == [-(2**63), 0, 2**63 - 1024]


def save_folder(rng):
    os.mkdir("in")
    x = picture(rng, np.uint8)
    Image.fromarray(x).save("in/a.png")
    tifffile.imwrite("in/b.tif", x)
    zarr.create_array("in/c.zarr", data=x)
    Path("in/notes.txt").write_text("not a picture")
    return x


@pytest.mark.parametrize("inputs", ["in", "in/a.png in/b.tif in/c.zarr"])
@pytest.mark.parametrize("folder", ["out", "in"])
def test_several_inputs_go_to_a_folder(run, rng, inputs, folder):
    expected = denoised(save_folder(rng))
    figures = run(f"denoise {inputs} {folder}")
    assert [Path(file["output"]).name for file in figures["files"]] == ["a.png", "b.tif", "c.zarr"]
    for result in Image.open(f"{folder}/a.png"), Image.open(f"{folder}/b.tif"), zarr.load(f"{folder}/c.zarr"):
        assert_array_equal(result, expected)


def test_one_input_may_go_to_a_folder(run, rng):
    save_folder(rng)
    zarr.open_group("group.zarr").create_array("inner", data=PICTURE)
    run("denoise in/a.png out/")
    run("denoise group.zarr/inner out")
    assert sorted(os.listdir("out")) == ["a.png", "inner.zarr"]


def test_a_bad_file_is_reported_and_the_rest_go_on(run, rng, capsys):
    save_folder(rng)
    Path("in/a.png").write_text("damaged")
    assert main(["denoise", "in", "out"]) == 1
    printed = capsys.readouterr()
    assert printed.err.startswith("fastnmm: in/a.png: cannot read".replace("/", os.sep))
    assert printed.err.count("\n") == 1
    assert [line.split()[0] for line in printed.out.splitlines()] == [
        f"{Path('in/b.tif')}:",
        f"{Path('in/c.zarr')}:",
        "written",
        "failed",
    ]
    assert sorted(os.listdir("out")) == ["b.tif", "c.zarr"]

    assert main(["denoise", "in", "out", "--json"]) == 1
    assert ["error" in file for file in json.loads(capsys.readouterr().out)["files"]] == [True, False, False]


def test_several_inputs_never_overwrite_each_other(run, rng):
    save_folder(rng)
    Image.new("L", (9, 9)).save("A.png")
    assert "both be written" in run.fails("denoise in/a.png A.png out")
    assert "must be a folder" in run.fails("denoise in/a.png in/b.tif A.png")
    assert "must be a folder" in run.fails("denoise in/a.png in/b.tif new.png")
    assert "must be a folder" in run.fails("denoise in/a.png in/b.tif in/c.zarr")
    assert "--plot" in run.fails("denoise in out --plot plot.png")


def test_progress_is_shown_on_a_terminal(run, rng, capsys, monkeypatch):
    save_folder(rng)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert main(["denoise", "in", "out"]) == 0
    assert "0/3" in capsys.readouterr().err


def test_a_file_from_which_nothing_is_removed_gets_a_warning(run):
    np.save("x.npy", np.repeat([0.0, 5, -2, 7], 50))
    run("denoise x.npy y.npy")
    assert "warning: nothing was removed" in run.warnings


@pytest.mark.parametrize("kind", ["sound", "stack", "mosaic"])
def test_each_kind_of_data_gets_what_the_library_gives_it(run, rng, kind):
    raw = scenes.mosaic(np.dstack([PICTURE, PICTURE / 2, 255 - PICTURE]))
    truth = {"sound": 20 * scenes.voice(20_000), "stack": np.stack([PICTURE[:40, :40]] * 40), "mosaic": raw}[kind]
    x = np.float32(truth + 10 * rng.standard_normal(truth.shape))
    np.save("x.npy", x)
    run("denoise x.npy y.zarr")
    run("denoise x.npy y.npy")
    assert_array_equal(np.load("y.npy"), nm.denoise(x))
    assert_array_equal(zarr.open_array("y.zarr")[...], nm.denoise(x))
