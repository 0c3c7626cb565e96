"""The noisy data, with its truth, on which the noise scores are fitted and judged.

The folder is that of `pytest bench --real`. A third of its pictures are held out: every third scene, every third
subject among the photographs, one frame from each microscope, and every third of the recordings and of the scans in
`science/`. So is the lower half of each texture.
Simulations are held out by their seed.
"""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pywt
from PIL import Image
from scipy import ndimage, signal
from skimage import data

from tests.denoise.noise import simulated
from tests.denoise.noise.simulated import NOISES, SIGNALS, autoregressive_noise, blurred_noise, detector

# Of the simulated signals, these are the most easily taken for noise.
FIELDS = "walk", "rough terrain", "smooth terrain", "blurred terrain", "texture"
HARD = *FIELDS, "swelling tone", "chord", "spikes of any height"
CURVES = "Blocks", "Bumps", "HeaviSine", "Doppler", "Piece-Regular", "Piece-Polynomial", "Ramp"
RECORDINGS = "ambient", "ecg", "ecg12", "eeg", "membrane", "quake"
SCANS = "b0", "ct", "mr2", "pines", "t1"


class Case(NamedTuple):
    kind: str
    noisy: np.ndarray
    truth: np.ndarray
    channel_axis: int | None = None

    @property
    def is_white(self) -> bool:
        """Whether the case has anything to teach a model of white noise."""
        words = "blurred", "voices", "cameras", "specimens", "photographs", "tinted", "unrelated", "zero-filled"
        return not any(word in self.kind for word in words)


def read(path: Path) -> np.ndarray:
    return np.asarray(Image.open(path), np.float32)


def part_of(names: Iterable, held_out: bool | None) -> list:
    """Return every third name, or the others, or for None all of them."""
    return [name for number, name in enumerate(sorted(names)) if held_out in (None, number % 3 == 2)]


def scenes(folder: Path, held_out: bool | None, kind: str = "scenes") -> list[np.ndarray]:
    return [read(path) for path in part_of(folder.glob(f"{kind}/*.png"), held_out)]


def science(folder: Path, names: Iterable[str], held_out: bool | None, ndim: int) -> Iterator[np.ndarray]:
    """Yield nearly clean recordings or scans. One with a further axis gives four of its leads, slices or bands."""
    for name in part_of(names, held_out):
        whole = np.load(folder / "science" / f"{name}.npz")["x"].astype(float)
        if whole.ndim == ndim:
            yield whole
        else:
            yield from np.moveaxis(whole, -1, 0)[np.arange(4) * whole.shape[-1] // 4]


def recordings(rng: np.random.Generator, folder: Path, held_out: bool | None) -> Iterator[Case]:
    """Yield real signals with each noise of an instrument, at a tenth and at three tenths of their spread."""
    for truth in science(folder, RECORDINGS, held_out, 1):
        for (name, noise), level in itertools.product(simulated.LINE_NOISES.items(), (0.1, 0.3)):
            yield Case(f"recordings, {name} noise", truth + level * truth.std() * noise(rng, truth.size), truth)


def whole_scenes(rng: np.random.Generator, folder: Path, held_out: bool | None) -> Iterator[Case]:
    for picture in scenes(folder, held_out, "whole_scenes"):
        for sigma, width in itertools.product((4, 8, 15), (0.8, 1)):
            yield with_noise(rng, "whole scenes, blurred noise", picture, sigma, width)
        yield with_noise(rng, "whole scenes, white noise", picture, rng.choice([2, 3, 5, 10]))


def scans(rng: np.random.Generator, folder: Path, held_out: bool | None) -> Iterator[Case]:
    for truth in science(folder, SCANS, held_out, 2):
        for sigma in truth.std() * np.array([0.1, 0.2, 0.4]):
            yield with_noise(rng, "scans, white noise", truth, sigma)
            yield with_noise(rng, "scans, blurred noise", truth, sigma, rng.uniform(0.5, 1.2))
            yield Case("scans, zero-filled", *simulated.zero_filled(rng, truth, sigma, rng.uniform(0.5, 0.9)))


def pairs(folder: Path, pattern: str, held_out: bool, one_in: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return single exposures and the means of many. Numbered crops of one subject stay together."""
    subjects = {path: path.name.split("_real")[0].rstrip("0123456789") for path in folder.glob(f"{pattern}/*_real.*")}
    aside = sorted(set(subjects.values()))[one_in - 1 :: one_in]
    chosen = sorted(path for path, subject in subjects.items() if (subject in aside) == held_out)
    return [(read(path), read(path.with_name(path.name.replace("_real.", "_mean.")))) for path in chosen]


def crop(rng: np.random.Generator, side: int, *pictures: np.ndarray) -> list[np.ndarray]:
    top, left = (rng.integers(max(length - side, 0) + 1) for length in pictures[0].shape[:2])
    return [picture[top : top + side, left : left + side] for picture in pictures]


def with_noise(
    rng: np.random.Generator, kind: str, truth: np.ndarray, sigma: float | np.ndarray, width: float = 0
) -> Case:
    """Return a picture with noise that is blurred by `width`."""
    noise = blurred_noise(rng, truth.shape, (width, width, 0)[: truth.ndim])
    return Case(kind, truth + sigma * noise, truth, -1 if truth.ndim == 3 else None)


def with_photons(rng: np.random.Generator, kind: str, truth: np.ndarray) -> Case:
    """Return a signal as a detector sees it, with from half a photon to 3,000 in its brightest sample."""
    light = truth - truth.min() + rng.uniform(0, 0.1) * np.ptp(truth)
    photon = light.max() / 10 ** rng.uniform(-0.3, 3.5)
    return Case(kind, detector(rng, light, photon, photon * rng.choice([0, 0.1, 1])), light)


def with_growing_noise(rng: np.random.Generator, kind: str, truth: np.ndarray) -> Case:
    """Return a picture whose noise is blurred, and grows with brightness."""
    sigma = rng.choice([0.5, 1, 2]) * np.sqrt(rng.uniform(5, 50) + truth)
    return with_noise(rng, kind, truth, sigma, rng.uniform(0.5, 1.2))


def patterns(rng: np.random.Generator, count: int, shapes: list[tuple[int, ...]]) -> Iterator[Case]:
    for _ in range(count):
        kind = rng.choice([*SIGNALS, *HARD, *HARD])
        noise = rng.choice([*NOISES, "normal", "blurred"])
        shape = shapes[rng.integers(len(shapes))]
        noisy, truth = simulated.simulate(rng, kind, shape, noise, 10 ** rng.uniform(-3, 0.5))
        if rng.random() < 0.25:
            noisy[rng.random(shape) < rng.choice([0.02, 0.05, 0.1, 0.15])] = np.nan
        if np.ptp(truth) and np.nanstd(noisy - truth):
            yield Case("patterns", noisy, truth)
    for shape in [shape for shape in shapes if np.prod(shape) < 2000] * (count // 50):
        yield Case("noise alone", rng.standard_normal(shape), np.zeros(shape))


def coloured_noise(rng: np.random.Generator, length: int) -> np.ndarray:
    """Return noise that is autoregressive, blurred, or cut off as resampling leaves it."""
    cut = signal.firwin(101, rng.uniform(0.15, 0.9), window=("kaiser", rng.uniform(4, 10)))
    kinds = (
        autoregressive_noise(rng, length, rng.uniform(0.05, 0.9)),
        blurred_noise(rng, length, rng.uniform(0.4, 2)),
        np.convolve(rng.standard_normal(length + 100), cut, "valid") / np.linalg.norm(cut),
    )
    return kinds[rng.integers(3)]


def lines(rng: np.random.Generator, pictures: list[np.ndarray], folder: Path, held_out: bool) -> Iterator[Case]:
    yield from patterns(rng, 8000, [(40,), (64,), (64,), (100,), (128,), (256,), (512,), (1000,), (2048,), (8192,)])
    for _ in range(400):
        kind, length = rng.choice(["spikes", "spikes of any height"]), rng.integers(60, 200)
        yield Case("spikes", *simulated.simulate(rng, kind, (length,), "normal", 10 ** rng.uniform(-2, -0.5)))
    for _ in range(500):
        truth = pywt.data.demo_signal(rng.choice(CURVES), 2 ** rng.integers(7, 15))
        truth *= 10 ** rng.uniform(0.2, 1.5) / truth.std()
        yield Case("curves, white noise", truth + rng.standard_normal(truth.size), truth)
        yield Case("curves, coloured noise", truth + coloured_noise(rng, truth.size), truth)
        yield with_photons(rng, "curves, photons", truth)
    for _ in range(300):
        truth = signal.resample_poly(simulated.voice(rng, 16000), rng.integers(1, 4), 1)
        sigma = truth.std() * 10 ** rng.uniform(-1.5, 0.2)
        yield Case("voices, coloured noise", truth + sigma * coloured_noise(rng, truth.size), truth)
    for picture in pictures[:250]:  # a scan across a scene is a natural signal, with texture everywhere
        truth = np.atleast_3d(picture)[:: rng.integers(3, 60), :, 0].ravel()
        yield Case("scans of scenes", truth + rng.choice([0.5, 2, 5, 10]) * rng.standard_normal(truth.size), truth)
    for _ in range(500):
        truth = simulated.power_law(rng, (2 ** rng.integers(9, 15),), rng.uniform(1, 2.5))
        yield Case("flicker", truth + truth.std() * 10 ** rng.uniform(-2, 0) * rng.standard_normal(truth.size), truth)
    for _ in range(500):  # a drift has the shading of a scene, and the steadiness of noise
        kind, length = rng.choice(FIELDS[:4]), 2 ** rng.integers(11, 16)
        level = 10 ** rng.uniform(-2.5, -0.5)
        yield Case("drifts, blurred noise", *simulated.simulate(rng, kind, (length,), "blurred", level))
    for _ in range(4):
        yield from recordings(rng, folder, held_out)
    for _ in range(24000):  # a few cells look like noise by chance, and it takes many cases to show how
        kind, length = rng.choice([*["walk", "sawtooth", "chord"] * 6, *SIGNALS]), rng.choice([128, 128, 256, 512])
        yield Case("short lines", *simulated.simulate(rng, kind, (length,), "normal", rng.choice([0.01, 0.3, 0.6])))


def images(rng: np.random.Generator, pictures: list[np.ndarray], folder: Path, held_out: bool) -> Iterator[Case]:
    shapes = [(10, 12), (5, 24), (16, 16), (5, 100), (8, 2000), (32, 32), (64, 64), (96, 128), (128, 128), (220, 220)]
    yield from patterns(rng, 4500, shapes)
    grey = [picture for picture in pictures if picture.shape == pictures[-1].shape]
    for picture in pictures:
        for sigma in rng.choice([2, 3, 5, 10], 2, replace=False):
            yield with_noise(rng, "scenes, white noise", picture, sigma)
        yield with_noise(rng, "scenes, blurred noise", picture, rng.choice([3, 6, 12]), rng.uniform(0.5, 1.2))
        yield with_noise(rng, "scenes, loud blurred noise", picture, rng.choice([25, 50]), rng.uniform(0.5, 1.2))
        for side in 32, 64, 96:
            yield with_noise(rng, "crops of scenes", *crop(rng, side, picture), rng.choice([2, 5, 15]))
    for picture in grey[::2]:
        yield with_photons(rng, "scenes, photons", picture)
        yield with_growing_noise(rng, "soft scenes, blurred noise", ndimage.gaussian_filter(picture, rng.uniform(0, 2)))
        noise = autoregressive_noise(rng, picture.shape, rng.uniform(0.1, 0.5))
        yield Case("scenes, mildly filtered noise", picture + rng.choice([8, 15]) * noise, picture)
    for texture in (data.grass(), data.gravel(), data.brick()) * 40:
        half = texture[256:] if held_out else texture[:256]
        yield with_noise(rng, "textures", *crop(rng, rng.choice([64, 128, 200]), half), rng.choice([0.5, 2, 5, 15]))
    photographs = pairs(folder, "*photos", held_out, 3)
    for picture in [picture for picture in pictures if picture.ndim == 3] * 12:
        (part,) = crop(rng, rng.choice([160, 256, 400]), picture)
        yield with_noise(rng, "colour scenes", part, rng.choice([2, 3, 5, 10]))
        yield with_noise(rng, "colour scenes, blurred noise", part, rng.choice([3, 6, 12]), rng.uniform(0.5, 1.2))
        soft = ndimage.gaussian_filter(part.mean(axis=2), rng.uniform(0, 3))
        yield with_growing_noise(rng, "soft scenes, blurred noise", soft)
        photons, quality = rng.choice([100, 300, 1000]), int(rng.choice([0, 85, 92]))
        yield Case("cameras", *simulated.camera(rng, part, photons, quality), -1)
    for _ in range(40):
        truth = np.dstack([grey[number] for number in rng.choice(len(grey), 3, replace=False)])
        yield with_noise(rng, "unrelated channels", truth, rng.choice([2, 3, 5]))
    for picture in grey:
        # Colour follows brightness, as in grass or fur, and less finely, as JPEG stores it.
        tint = 1 + 0.1 * blurred_noise(rng, (*picture.shape, 3), (20, 20, 0))
        hue = 10 ** rng.uniform(-1.5, -0.5) * rng.standard_normal(3)
        truth = picture[..., None] * tint + hue * ndimage.gaussian_filter(picture, rng.uniform(0.5, 1.5))[..., None]
        yield with_noise(rng, "tinted scenes", truth, rng.choice([1, 2, 3]), rng.choice([0, 0, 1]))
    for _ in range(80):
        count, width = int(10 ** rng.uniform(2.5, 4.3)), rng.uniform(0.7, 1.6)
        skies = [simulated.stars(rng, count, width) for _ in range(rng.choice([1, 1, 1, 3]))]
        yield with_noise(rng, "stars", np.dstack(skies).squeeze(), 10 ** rng.uniform(-0.5, 0.5))
    for noisy, truth in pairs(folder, "microscopy", held_out, 2):
        yield Case("microscopes", noisy, truth)
        for _ in range(12):
            yield Case("microscopes", *crop(rng, 256, noisy, truth))
            yield with_noise(rng, "specimens", *crop(rng, 256, truth), rng.choice([6, 12, 25]), rng.uniform(0.5, 1.2))
            yield with_growing_noise(rng, "specimens", *crop(rng, 256, truth))
    for _ in range(30):
        yield with_photons(rng, "dark fields", simulated.dark_field(rng))
    for noisy, truth in photographs:
        yield Case("photographs", noisy, truth, -1)
    yield from whole_scenes(rng, folder, held_out)
    yield from scans(rng, folder, held_out)


def volumes(rng: np.random.Generator, pictures: list[np.ndarray]) -> Iterator[Case]:
    yield from patterns(
        rng, 2500, [(5, 5, 5), (8, 8, 8), (5, 20, 20), (15, 15, 30), (32, 32, 32), (5, 64, 64), (40, 40, 40)]
    )
    for _ in range(60):
        field = blurred_noise(rng, (48, 56, 56), rng.uniform(5, 12))
        truth = 10 ** rng.uniform(0.5, 1.3) * (rng.random() * field + (field > rng.uniform(0, 1.5)))
        yield Case("bodies, white noise", truth + rng.standard_normal(truth.shape), truth)
        kinds = (
            blurred_noise(rng, truth.shape, rng.uniform(0.5, 1.2)),
            autoregressive_noise(rng, truth.shape, rng.uniform(0.2, 0.6)),
        )
        yield Case("bodies, coloured noise", truth + kinds[rng.integers(2)], truth)
        yield with_photons(rng, "bodies, photons", truth)
    for picture in [picture for picture in pictures if picture.ndim == 2]:
        speed = rng.choice([0, 0.3, 1, 2])
        truth = np.stack(
            [
                ndimage.shift(picture, (speed * frame, 0), order=1, mode="mirror")[:128, :128]
                for frame in range(rng.choice([6, 16]))
            ]
        )
        width = rng.uniform(0.5, 1.2)
        yield Case("films, white noise", truth + rng.choice([2, 5, 10]) * rng.standard_normal(truth.shape), truth)
        yield Case(
            "films, blurred noise",
            truth + rng.choice([6, 12, 25]) * blurred_noise(rng, truth.shape, (0, width, width)),
            truth,
        )
    for _ in range(30):
        truth = np.tile(blurred_noise(rng, (48, 48), rng.uniform(0, 2)), (rng.choice([8, 32]), 1, 1))
        yield Case("still textures", truth + 10 ** rng.uniform(-2, 0) * rng.standard_normal(truth.shape), truth)
        truth = simulated.stars(rng, int(10 ** rng.uniform(2, 4)), rng.uniform(0.7, 1.6), (40, 48, 48))
        yield Case("beads", truth + 0.3 * rng.standard_normal(truth.shape), truth)
    for picture in [picture for picture in pictures if picture.ndim == 2][::3]:
        (scene,) = crop(rng, 96, ndimage.gaussian_filter(picture, rng.uniform(0, 3)) + rng.uniform(0, 200))
        truth = np.tile(10 ** rng.uniform(-0.7, 0.5) * scene / scene.mean(), (rng.choice([8, 20]), 1, 1))
        noisy = simulated.amplified_photons(rng, truth, rng.choice([1, 2, 4]), rng.choice([0.02, 0.1, 0.3]))
        yield Case("frames, amplified photons", noisy, truth)
    for _ in range(150):  # bright cells are rough here too, as they are among photons
        noise, side = rng.choice(["normal", "blurred"]), int(rng.choice([24, 32, 40]))
        yield Case("spikes", *simulated.simulate(rng, "spikes", (side,) * 3, str(noise), 10 ** rng.uniform(-1.3, 0)))


def corpus(folder: Path, ndim: int, held_out: bool) -> Iterator[Case]:
    rng = np.random.default_rng([ndim, held_out])
    pictures = scenes(folder, held_out)
    if ndim == 2:
        return images(rng, pictures, folder, held_out)
    return lines(rng, pictures, folder, held_out) if ndim == 1 else volumes(rng, pictures)
