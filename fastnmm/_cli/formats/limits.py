"""The largest inputs that we take. A header of a few bytes can claim any size, so each is checked before reading."""

from pathlib import Path

from fastnmm._cli.errors import Unsupported

MOST_IN_MEMORY = 500_000_000  # samples, which take about 4 GB with their estimate
MOST_FOR_A_BYTE = 100  # samples, in a file larger than that. Noisy data never compresses so well.
MOST_STREAMED = 500_000_000_000  # samples, which take hours
MOST_CHUNKS = 100_000_000  # each takes a fraction of a millisecond, even if it is absent


def check(owner: Path | str, count: int, unit: str, limit: int, advice: str) -> None:
    if count > limit:
        raise Unsupported(f"{owner} has {count:,} {unit}, and the limit is {limit:,}; {advice}")


def check_read_whole(path: Path, samples: int) -> None:
    size = path.stat().st_size
    if samples > max(MOST_IN_MEMORY, MOST_FOR_A_BYTE * size):
        raise Unsupported(
            f"{path} claims {samples:,} samples in {size:,} bytes; the limit for a file that is read whole is "
            f"{MOST_IN_MEMORY:,}, or {MOST_FOR_A_BYTE} for each byte. If it is not damaged, save it as Zarr"
        )
