"""The real train step, compiled for devices that need not exist, and what its program shows."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
from jax.sharding import NamedSharding

from bilm_jax.corpus.negatives import draw_negatives
from bilm_jax.ops.compute import Compute
from bilm_jax.ops.lstm.cell import TIME_LOOP
from bilm_jax.parallel.mesh import SHARDED, make_mesh
from bilm_jax.parallel.table import TableLayout
from bilm_jax.text.characters import Spellings
from bilm_jax.training.batches import BatchShape
from bilm_jax.training.policy import Flags
from bilm_jax.training.state import StateLayout
from bilm_jax.training.step import make_step

_COLLECTIVE = re.compile(
    r" = (.*?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)


@dataclass(frozen=True)
class Collective:
    kind: str
    largest_array: int
    """In elements."""
    in_time_loop: bool


def lower_step(
    shape: BatchShape, devices: Sequence[jax.Device], compute: Compute
) -> jax.stages.Lowered:
    table, config = TableLayout(make_mesh(devices), shape.vocabulary), shape.config
    ids = np.zeros((2, config.train.unroll, shape.microbatch_rows), np.int32)
    draw = partial(draw_negatives, shape.vocabulary, config.softmax.negatives or 0, 0, 0)
    batch = shape.assemble(0, 0, Spellings.of(["a"]), ids, ids, draw)
    sharding = NamedSharding(table.mesh, SHARDED)

    def stacked(count: int, x: np.ndarray) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((count * len(devices), *x.shape), x.dtype, sharding=sharding)

    batch = jax.tree.map(partial(stacked, config.cluster.microbatches), batch)
    inputs = batch, stacked(1, np.array(Flags(), np.int32))
    return make_step(shape, table, compute).lower(StateLayout(config, table).abstract, *inputs)


def memory_needed(compiled: jax.stages.Compiled) -> int:
    use = compiled.memory_analysis()
    assert use is not None
    arrays = use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    return int(arrays + use.temp_size_in_bytes + use.generated_code_size_in_bytes)


def time_loops(hlo: str) -> list[str]:
    """The bodies of the loops that the model names as its loops over time."""
    loops = (line for line in hlo.splitlines() if " while(" in line and TIME_LOOP in line)
    return [name for line in loops for name in re.findall(r"body=(%[\w.-]+)", line)]


def collectives(hlo: str) -> list[Collective]:
    """Every collective of an optimised program."""
    parts = re.split(r"^(?:ENTRY )?(%\S+) \(.*\{$", hlo, flags=re.MULTILINE)
    bodies = dict(zip(parts[1::2], parts[2::2], strict=True))
    waiting, inside = time_loops(hlo), set()
    while waiting:
        if (name := waiting.pop()) in bodies and name not in inside:
            inside.add(name)
            waiting += re.findall(r"%[\w.-]+", bodies[name])
    return [
        Collective(kind, max(map(_elements, re.findall(r"\[([\d,]*)\]", shapes))), name in inside)
        for name, body in bodies.items()
        for shapes, kind in _COLLECTIVE.findall(body)
    ]


def _elements(shape: str) -> int:
    return math.prod(int(size) for size in shape.split(",") if size)
