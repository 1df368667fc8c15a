"""The machine's limit: its best matrix rate and its memory bandwidth."""

import os
import platform
import re
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

_SIZE = 2_048
_STREAMED_FLOATS = 100_000_000  # Far beyond any cache.


class Cost(NamedTuple):
    """What one unit of work needs, however it is programmed."""

    flops: float
    streamed_bytes: float = 0.0


class Rates(NamedTuple):
    flops: float
    streamed_bytes: float

    def seconds_for(self, cost: Cost) -> float:
        return cost.flops / self.flops + cost.streamed_bytes / self.streamed_bytes


def gauge() -> Callable[[], Rates]:
    """The faster of XLA's and PyTorch's float32 products, and an update in place."""
    import jax
    import torch

    ours, theirs = jax.numpy.ones((_SIZE, _SIZE)), torch.ones(_SIZE, _SIZE)
    product, stream = jax.jit(jax.numpy.matmul), torch.ones(_STREAMED_FLOATS)

    def best(*works: Callable[[], object]) -> float:
        return min(min(timeit.repeat(work, number=1, repeat=3)) for work in works)

    return lambda: Rates(
        2
        * _SIZE**3
        / best(lambda: product(ours, ours).block_until_ready(), lambda: theirs @ theirs),
        8 * _STREAMED_FLOATS / best(stream.neg_),
    )


def machine_name() -> str:
    described = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", described.read_text()) if described.exists() else []
    name = re.sub(r"\((R|TM)\)", "", names[0]) if names else platform.machine()
    return f"{os.cpu_count()} × {name}"
