"""The largest inputs that we take. A header of a few bytes can claim any size, so each is checked before reading."""

import math
from pathlib import Path

from fastnmm._cli.errors import Unsupported
from fastnmm._cli.streaming import Shape

MOST_IN_MEMORY = 500_000_000  # samples, which take about 4 GB with their estimate
MOST_FOR_A_BYTE = 100  # samples, in a file larger than that. Noisy data never compresses so well.
MOST_STREAMED = 500_000_000_000  # samples, which take hours
MOST_CHUNKS = 100_000_000  # each takes a fraction of a millisecond, even if it is absent


def check_read_whole(path: Path, samples: int) -> None:
    size = path.stat().st_size
    if samples > max(MOST_IN_MEMORY, MOST_FOR_A_BYTE * size):
        raise Unsupported(
            f"{path} claims {samples:,} samples in {size:,} bytes; the limit for a file that is read whole is "
            f"{MOST_IN_MEMORY:,}, or {MOST_FOR_A_BYTE} for each byte. If it is not damaged, save it as Zarr"
        )


def check_written_whole(samples: int, format_name: str) -> None:
    if samples > MOST_IN_MEMORY:
        raise Unsupported(
            f"the result has {samples:,} samples, and the limit for {format_name} is {MOST_IN_MEMORY:,}; write a TIFF"
        )


def check_noise_sample(path: Path, samples: int) -> None:
    if samples > MOST_IN_MEMORY:
        raise Unsupported(f"{path} has {samples:,} samples, and the limit for a noise sample is {MOST_IN_MEMORY:,}")


def check_streamed(path: Path, shape: Shape, chunk: Shape, shard: Shape) -> None:
    samples = math.prod(shape)
    if samples > MOST_STREAMED:
        raise Unsupported(f"{path} claims {samples:,} samples, and the limit is {MOST_STREAMED:,}; split it")
    if math.prod(shard) > MOST_IN_MEMORY:
        raise Unsupported(
            f"{path} has {math.prod(shard):,} samples in a chunk or shard, and the limit is {MOST_IN_MEMORY:,}; "
            "save it in smaller ones"
        )
    chunks = math.prod(math.ceil(length / step) for length, step in zip(shape, chunk, strict=True))
    if chunks > MOST_CHUNKS:
        raise Unsupported(f"{path} claims {chunks:,} chunks, and the limit is {MOST_CHUNKS:,}; save it in larger ones")
