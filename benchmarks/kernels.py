"""Where a GPU's time goes, read from a profiler trace."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import jax


class Kernel(NamedTuple):
    name: str
    start_ms: float
    end_ms: float


def read_kernels(trace: Path) -> list[Kernel]:
    """Every kernel that a GPU ran, in order. Transfers from and to the host are left out.
    The profiler misses most repeats of a loop that lies inside a CUDA graph."""
    profile = jax.profiler.ProfileData.from_file(str(max(trace.rglob("*.xplane.pb"))))
    kernels = [
        Kernel(event.name, event.start_ns / 1e6, (event.start_ns + event.duration_ns) / 1e6)
        for plane in profile.planes
        if plane.name.startswith("/device:GPU")
        for line in plane.lines
        if line.name.startswith("Stream")
        for event in line.events
        if not re.search("H2D|D2H", event.name)
    ]
    return sorted(kernels, key=lambda kernel: kernel.start_ms)


def busy_ms(kernels: list[Kernel]) -> float:
    """The time in which at least one kernel ran."""
    total = until = 0.0
    for _, start, end in kernels:
        total, until = total + max(0, end - max(start, until)), max(until, end)
    return total


def longest(kernels: list[Kernel], steps: int) -> list[tuple[str, float, float]]:
    """Each kernel's name, milliseconds a step and calls a step."""
    time: dict[str, float] = {}
    for name, start, end in kernels:
        time[name] = time.get(name, 0) + end - start
    calls = Counter(kernel.name for kernel in kernels)
    return sorted(((n, t / steps, calls[n] / steps) for n, t in time.items()), key=lambda r: -r[1])
