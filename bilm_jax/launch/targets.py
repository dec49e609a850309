"""The hardware that `bilm plan` knows."""

import math
import os
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from bilm_jax.errors import BilmError

if TYPE_CHECKING:
    import jax

_MOST_CHIPS = 8192


@dataclass(frozen=True)
class Chip:
    """Memory, bfloat16 rate and memory bandwidth are NVIDIA's figures, and for TPUs those of JAX's
    `tpu_info`. The rate at which a chip exchanges data with the rest is an assumption."""

    memory: float
    flops_per_s: float
    memory_bytes_per_s: float
    link_bytes_per_s: float


_CHIPS = {
    "v4": Chip(34.4e9, 275e12, 1230e9, 100e9),
    "v5e": Chip(17.2e9, 197e12, 820e9, 90e9),
    "v5p": Chip(103e9, 459e12, 2460e9, 200e9),
    "v6e": Chip(34.4e9, 920e12, 1640e9, 180e9),
    "h100": Chip(80e9, 989e12, 3350e9, 200e9),
}


@dataclass(frozen=True)
class Target:
    name: str
    chip: Chip
    chips: int
    devices: "list[jax.Device] | None"
    """What to compile for, where that is possible without the hardware."""


def find_target(name: str) -> Target:
    if name == "local":
        return _local()
    match = re.fullmatch(r"(\w+):([1-9]\d*(?:x[1-9]\d*)*)", name)
    sides = match[2].split("x") if match else []
    if not match or len(sides) != {"h100": 1, "v5e": 2, "v6e": 2, "v4": 3, "v5p": 3}.get(match[1]):
        raise BilmError(
            f"--target {name}: write local, h100:8, v5e:8x8, v6e:8x8, v4:4x4x4 or v5p:4x4x4."
        )
    if (chips := math.prod(map(int, sides))) > _MOST_CHIPS:
        raise BilmError(f"--target {name} has more than the limit of {_MOST_CHIPS:,} chips.")
    # libtpu is wanted only as a compiler. It must not look for a TPU, or ask a metadata server.
    os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
    return Target(name, _CHIPS[match[1]], chips, None if match[1] == "h100" else _tpu_devices(name))


def _tpu_devices(name: str) -> "list[jax.Device] | None":
    from importlib.util import find_spec

    from jax.experimental import topologies

    if find_spec("libtpu") is None:
        return None
    try:
        return list(topologies.get_topology_desc(platform="tpu", topology_name=name).devices)
    except RuntimeError as error:
        raise BilmError(f"--target {name}: libtpu knows no such slice: {error}") from None


def _local() -> Target:
    import jax

    from bilm_jax.ops.compute import compute_for
    from bilm_jax.ops.speed import matmul_rate

    devices = jax.local_devices()
    host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / len(devices)
    memory = (devices[0].memory_stats() or {}).get("bytes_limit", host)
    rate = matmul_rate(compute_for(devices[0], "auto"))
    return Target("local", Chip(memory, rate, math.inf, 10e9), len(devices), devices)
