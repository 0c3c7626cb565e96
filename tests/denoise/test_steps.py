"""A call is a few plain steps: none runs twice on the same data, none calls itself, and they nest shallowly."""

import collections
import sys

import numpy as np
import pytest

import fastnmm as nm
from tests.denoise.scenes import mosaic, voice
from tests.denoise.test_denoise import CAMERA, COLOUR, noisy

KINDS = {
    "an image": (CAMERA[:200, :200], {}),
    "a large image": (np.tile(CAMERA, (2, 2)), {}),
    "a small image among padding": (np.pad(CAMERA[:100, :100], [(900, 0), (0, 900)], constant_values=np.nan), {}),
    "a sound": (30 * voice(20_000), {}),
    "colours": (COLOUR, {"channel_axis": 2}),
    "a mosaic": (mosaic(COLOUR), {}),
    "like frames": (np.repeat(CAMERA[None, 100:148, 200:248], 32, axis=0), {}),
    "SURE's threshold": (CAMERA[:200, :200], {"method": "sure"}),
    "SURE's threshold in long bands": (np.tile(CAMERA, (2, 2)), {"method": "sure"}),
    "BayesShrink in colour": (COLOUR, {"method": "bayes", "channel_axis": 2}),
}


def calls_made(x, options):
    """Return the chains of the package's functions in a call of `denoise`, and how often each was called."""
    chain, chains, counts = [], [], collections.Counter()

    def watch(frame, event, argument):
        name = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
        if not name.startswith("fastnmm.") or name.endswith(">"):
            return  # another library's, or a comprehension, which is a frame only before Python 3.12
        if event == "call":
            chain.append(name)
            chains.append(tuple(chain))
            counts[frame.f_code.co_name] += 1
        elif event == "return":
            chain.pop()

    nm.denoise(x, workers=1, **options)  # compiles, and fills the caches of tables
    sys.setprofile(watch)
    try:
        nm.denoise(x, workers=1, **options)
    finally:
        sys.setprofile(None)
    return set(chains), counts


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_is_fitted_twice_and_calls_nest_shallowly(rng, kind):
    truth, options = KINDS[kind]
    chains, counts = calls_made(noisy(rng, truth, 15), options)
    fits = 2 if kind == "like frames" else 1  # their mean is an image with a fit of its own
    assert (counts["denoise"], counts["measure_noise"], counts["fit_method"]) == (1, fits, fits)
    for chain in chains:
        assert len(chain) <= 20, chain
        assert sum(name.startswith("fastnmm._denoise.") for name in chain) <= 15, chain
        assert len(set(chain)) == len(chain) or "records" in chain[-1], chain  # a record may hold records
