"""What the GPU nodes of a Slurm partition have, so that a job asks for its GPUs' share of one."""

import re
from typing import NamedTuple

from bilm_jax.errors import BilmError
from bilm_jax.launch.command import call


class Node(NamedTuple):
    cpus: int
    memory_mb: int
    gpus: int


def gpu_nodes(partitions: str | None) -> list[Node]:
    """The kinds of node in the named partitions, or in the default one. Off a cluster, none."""
    chosen = [f"--partition={partitions}"] if partitions else []
    try:
        listing = call(["sinfo", "--noheader", "--exact", "--format=%P|%c|%m|%G", *chosen])
    except BilmError:  # a dry run needs no cluster, and sbatch reports one that does not answer
        return []
    nodes = []
    for line in listing.splitlines():
        partition, cpus, memory_mb, resources = line.split("|")
        # As in gpu:h100:8(S:0-1),shard:64. A star marks the default partition.
        counts = re.findall(r"(?:^|,)gpu(?::[^:,(]+)*:(\d+)", resources)
        if counts and (partitions or partition.endswith("*")):
            nodes.append(Node(int(cpus), int(memory_mb), sum(map(int, counts))))
    return nodes
