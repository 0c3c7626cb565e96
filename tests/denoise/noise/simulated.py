"""Signals, and noise as instruments make it, for the tests, the benchmarks and the fit of the score."""

import io

import numpy as np
from PIL import Image
from scipy import ndimage, signal

HARM = 0.25  # dB: where a signal fills every band there is nothing to gain, and chance may then cost this much
GAMMA = 2.2
READ_NOISE = 1.0  # in photons
CROSS = np.array([[0, 1, 0], [1, 4, 1], [0, 1, 0]]) / 4
SQUARE = np.outer([1, 2, 1], [1, 2, 1]) / 4


def gain(x, estimate, truth):
    """Return the gain in dB over the input, where it has no gaps."""
    return 10 * np.log10(np.nanmean((x - truth) ** 2) / np.nanmean((estimate - truth) ** 2))


def blurred_noise(rng, shape, width=1.0):
    noise = ndimage.gaussian_filter(rng.standard_normal(shape), width, mode="wrap")
    return noise / noise.std()


def autoregressive_noise(rng, shape, correlation=0.8):
    """Return noise of unit variance that is correlated along the first axis."""
    return signal.lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], rng.standard_normal(shape), axis=0)


def low_passed_noise(rng, length, kept):
    """Return noise of unit variance behind a filter that keeps this share of the frequencies."""
    taps = signal.firwin(101, kept)
    return np.convolve(rng.standard_normal(length + 100), taps, "valid") / np.linalg.norm(taps)


LINE_NOISES = {
    "white": lambda rng, length: rng.standard_normal(length),
    "anti-aliased": lambda rng, length: low_passed_noise(rng, length, 0.8),
    "low-passed": lambda rng, length: low_passed_noise(rng, length, 1 / 3),
    "AR(1) 0.3": lambda rng, length: autoregressive_noise(rng, length, 0.3),
    "AR(1) 0.8": lambda rng, length: autoregressive_noise(rng, length, 0.8),
}


def zero_filled(rng, picture, sigma, kept):
    """Return a noisy scan whose k-space is zero beyond a share of each axis, and the same without noise."""
    measured = np.all(np.abs(np.meshgrid(*map(np.fft.fftfreq, picture.shape), indexing="ij")) <= kept / 2, axis=0)
    truth, noise = (
        np.fft.ifftn(measured * np.fft.fftn(part)).real for part in (picture, rng.normal(size=picture.shape))
    )
    return truth + sigma * noise / noise.std(), truth


def detector(rng, truth, photon_value, read_noise=0.0):
    return photon_value * rng.poisson(truth / photon_value) + read_noise * rng.standard_normal(truth.shape)


def amplified_photons(rng, light, evenness, read_noise):
    """Return photons that each have a gain of their own, from a gamma distribution with the mean 1."""
    return rng.gamma(evenness * rng.poisson(light)) / evenness + read_noise * rng.standard_normal(light.shape)


def _develop(raw):
    """Keep the colours of a Bayer mosaic, fill in green and then the differences from it, and apply the gamma."""
    seen = np.zeros(raw.shape)
    seen[::2, ::2, 0] = seen[::2, 1::2, 1] = seen[1::2, ::2, 1] = seen[1::2, 1::2, 2] = 1
    green = ndimage.convolve(raw[..., 1] * seen[..., 1], CROSS, mode="mirror")[..., None]
    colour = green + ndimage.convolve((raw - green) * seen, SQUARE[..., None], mode="mirror") * [1, 0, 1]
    return 255 * colour.clip(0, 1) ** (1 / GAMMA)


def camera(rng, picture, photons, quality=None):
    """Return a shot of an 8-bit colour picture, with so many photons in a white pixel, and the same without noise."""
    sharp = 0.01 + 0.95 * (picture / 255) ** GAMMA
    light = ndimage.gaussian_filter(sharp, (0.7, 0.7, 0))
    shot = _develop(detector(rng, light, 1 / photons, READ_NOISE / photons)).round().astype(np.uint8)
    if quality:
        saved = io.BytesIO()
        Image.fromarray(shot).save(saved, "JPEG", quality=quality)
        shot = np.asarray(Image.open(saved))
    return shot, _develop(light)


def phase(rng, shape):
    return 2 * np.pi * np.tensordot(rng.uniform(0.02, 0.49, len(shape)), np.indices(shape), 1) + rng.uniform(0, 7)


def power_law(rng, shape, exponent):
    radius = np.linalg.norm(np.meshgrid(*map(np.fft.fftfreq, shape), indexing="ij"), axis=0)
    radius.flat[0] = np.inf
    return np.fft.ifftn(np.fft.fftn(rng.standard_normal(shape)) * radius ** (-exponent / 2)).real


def cycles(rng, shape):
    return np.indices(shape).sum(axis=0) / rng.uniform(6, 40)


def steps(rng, shape):
    side = rng.integers(4, 20)
    return rng.standard_normal(np.floor_divide(shape, side) + 1)[tuple(np.indices(shape) // side)]


SIGNALS = {
    "tone": lambda rng, shape: np.sin(phase(rng, shape)),
    "chord": lambda rng, shape: sum(np.sin(phase(rng, shape)) for _ in range(4)),
    "swelling tone": lambda rng, shape: np.linspace(0, 1, shape[-1]) * (2 + np.sin(phase(rng, shape))),
    "chirp": lambda rng, shape: np.sin(np.pi * (np.indices(shape) ** 2).sum(axis=0) / (3 * max(shape))),
    "square wave": lambda rng, shape: np.floor(2 * cycles(rng, shape)) % 2,
    "sawtooth": lambda rng, shape: cycles(rng, shape) % 1,
    "chequers": lambda rng, shape: (np.indices(shape) // rng.integers(1, 6)).sum(axis=0) % 2.0,
    "steps": steps,
    "ramp": lambda rng, shape: cycles(rng, shape),
    "slow wave": lambda rng, shape: np.sin(cycles(rng, shape) / 2),
    "walk": lambda rng, shape: np.cumsum(rng.standard_normal(shape), axis=-1),
    "rough terrain": lambda rng, shape: power_law(rng, shape, 2),
    "smooth terrain": lambda rng, shape: power_law(rng, shape, 3.5),
    "blurred terrain": lambda rng, shape: ndimage.gaussian_filter(power_law(rng, shape, 2), 1),
    "texture": lambda rng, shape: blurred_noise(rng, shape, rng.uniform(0.7, 2)),
    "spikes": lambda rng, shape: (rng.random(shape) < 0.05) * 1.0,
    "spikes of any height": lambda rng, shape: (rng.random(shape) < 0.1) * rng.standard_normal(shape),
}

NOISES = {
    "normal": lambda rng, truth: rng.standard_normal(truth.shape),
    "uniform": lambda rng, truth: rng.uniform(-1, 1, truth.shape),
    "heavy-tailed": lambda rng, truth: rng.standard_t(4, truth.shape),
    "growing": lambda rng, truth: np.sqrt(0.2 + truth - truth.min()) * rng.standard_normal(truth.shape),
    "blurred": lambda rng, truth: blurred_noise(rng, truth.shape, 0.8),
}


def simulate(rng, kind, shape, noise, level):
    """Return a noisy signal and the truth, whose standard deviations are in the ratio `level`."""
    truth = SIGNALS[kind](rng, shape)
    truth /= truth.std() or 1
    draws = NOISES[noise](rng, truth)
    return truth + level * draws / (draws.std() or 1), truth


def stars(rng, count, width, shape=(256, 256)):
    """Return a sky of 100, with stars whose fluxes follow a power law."""
    sky = np.zeros(shape)
    np.add.at(sky, tuple(rng.integers(0, side, count) for side in shape), 30 * (1 + rng.pareto(1, count)))
    return 100 + ndimage.gaussian_filter(sky, width)


def voice(rng, length):
    """Return syllables of gliding harmonics and of hiss, with pauses, at about 16,000 samples a second."""
    parts = []
    while sum(map(len, parts)) < length:
        time = np.linspace(0, 1, rng.integers(1000, 4000))
        cycle = np.cumsum(rng.uniform(0.04, 0.1) * (1 + rng.uniform(-0.2, 0.2) * time))
        vowel = sum(rng.random() / k * np.sin(k * cycle) for k in range(1, 20))
        sound = vowel if rng.random() < 0.8 else 0.1 * rng.standard_normal(time.size)
        parts += [rng.lognormal(0, 0.5) * np.sin(np.pi * time) * sound, np.zeros(rng.integers(0, 3000))]
    return np.concatenate(parts)[:length]


def dark_field(rng, cells=6):
    """Return the mean photons in each pixel: a few dim cells on a field that is all but black."""
    y, x = np.indices((256, 256))
    bodies = [np.exp(-((((y - a) ** 2 + (x - b) ** 2) / 80) ** 2)) for a, b in rng.uniform(20, 236, (cells, 2))]
    return 0.02 + 8 * np.max(bodies, axis=0)
