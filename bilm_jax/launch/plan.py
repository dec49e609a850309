"""What a run will need on a target, before anyone pays for it."""

import logging
from dataclasses import asdict, dataclass

import jax
import numpy as np
import optax

from bilm_jax.config.schema import Config
from bilm_jax.corpus.rows import RowReader
from bilm_jax.corpus.store import Corpus
from bilm_jax.errors import is_out_of_memory
from bilm_jax.formats.stored_model import count_parameters, dense_shapes, softmax_shapes
from bilm_jax.launch.compiled import Collective, collectives, lower_step, memory_needed, time_loops
from bilm_jax.launch.targets import Target
from bilm_jax.ops.compute import Compute, compute_for
from bilm_jax.optim import build_optimizer
from bilm_jax.text.characters import Spellings
from bilm_jax.training.batches import BatchShape
from bilm_jax.training.settings import check_devices, check_negatives, settle

BENCHMARK_WORDS, BENCHMARK_TOKENS = 793_471, 768_648_884 + 30_301_028
_ASSUMED_UTILISATION = 0.26  # what `elmo` reaches on one H100
_MEASURED_UTILISATION = 0.7  # of a measured matmul, where the other is of the hardware peak

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Memory:
    """Bytes on one chip, by arithmetic."""

    weights: int
    table: int
    activations: int


@dataclass(frozen=True)
class Plan:
    target: str
    chips: int
    rows_per_chip: int
    vocabulary: int
    memory_per_chip: int
    memory_source: str
    memory_limit: int
    fits: bool
    advice: str | None
    flops_per_step: float
    bytes_sent_per_chip: int
    collectives: list[Collective] | None
    time_loops: int | None
    steps: int
    estimated_tokens_per_s: float
    estimated_hours: float


def plan(config: Config, target: Target, corpus: Corpus | None) -> Plan:
    """With no corpus, this assumes the benchmark's sizes."""
    check_devices(config, target.chips)
    tokens = corpus.train.targets if corpus else BENCHMARK_TOKENS
    steps_per_epoch = tokens // config.train.tokens_per_step
    shape = _batch_shape(settle(config, steps_per_epoch), target.chips, corpus)
    check_negatives(config, shape.vocabulary)
    compute = Compute("float32" if config.train.precision == "float32" else "bfloat16", True)
    if target.devices:
        compute = compute_for(target.devices[0], config.train.precision, config.cluster.lstm)
    dense = count_parameters(config.model)
    parts = _memory(shape, dense, compute)
    memory, source, found, loops = sum(asdict(parts).values()), "estimate", None, None
    if target.devices:
        log.info(f"Compiling the step for {target.name}; at full size this takes minutes")
        try:
            compiled = lower_step(shape, target.devices, compute).compile()
            memory, source = memory_needed(compiled), "compiler"
            hlo = compiled.as_text() or ""
            found, loops = collectives(hlo), len(time_loops(hlo))
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            memory = max(memory, int(target.chip.memory) + 1)
            log.warning(str(error).partition("\n")[0])
    elif not target.name.startswith("h100"):
        log.warning("libtpu is not installed (the `tpu` extra), so memory is only estimated.")

    exchanged = _bytes_sent(shape, dense)
    step_s = _step_seconds(shape, target, dense, exchanged)
    steps = config.train.total_steps(steps_per_epoch)
    fits = memory <= target.chip.memory
    return Plan(
        target=target.name,
        chips=target.chips,
        rows_per_chip=shape.rows,
        vocabulary=shape.vocabulary,
        memory_per_chip=memory,
        memory_source=source,
        memory_limit=int(target.chip.memory),
        fits=fits,
        advice=None if fits else _advice(parts),
        flops_per_step=shape.flops,
        bytes_sent_per_chip=exchanged,
        collectives=found,
        time_loops=loops,
        steps=steps,
        estimated_tokens_per_s=config.train.tokens_per_step / step_s,
        estimated_hours=steps * step_s / 3600,
    )


def _batch_shape(config: Config, chips: int, corpus: Corpus | None) -> BatchShape:
    rows = config.train.global_batch // chips // config.cluster.microbatches
    if corpus:
        samples = RowReader(corpus.train, config.train, config.seed).sample(rows)
        words, size = corpus.train.spellings, len(corpus.vocabulary)
    else:  # Made-up words that repeat, and are as long, about as the benchmark's are.
        random, size = np.random.default_rng(0), BENCHMARK_WORDS
        chance = 1 / (np.arange(50_000) + 2.0)
        shape = (32, 2, config.train.unroll, rows)
        samples = list(random.choice(len(chance), shape, p=chance / chance.sum()))
        lengths = 1 + random.poisson(np.minimum(0.7 * np.log(2 / chance), 6.2))
        words = Spellings.of(["a" * length for length in lengths])
    return BatchShape.fitting(samples, words, config, size, chips)


def _memory(shape: BatchShape, dense: int, compute: Compute) -> _Memory:
    config, half = shape.config, 2 if compute.dtype == "bfloat16" else 4
    lstm, encoder = config.model.lstm, config.model.encoder
    positions = 2 * shape.microbatch_rows * config.train.unroll
    optimizer, shard = build_optimizer(config.optimizer), -(-shape.vocabulary // shape.devices)
    negatives = config.softmax.negatives or shape.vocabulary
    recurrent = positions * lstm.layers * lstm.cells * (5 * half + 4)
    rows = min(
        shape.vocabulary, 2 * shape.rows * (config.train.unroll + negatives // shape.draw_rows)
    )
    softmax = 8 * positions * negatives + 16 * rows * lstm.dim
    words = sum(bucket.words for bucket in shape.buckets)
    return _Memory(
        weights=_with_state(optimizer.dense, dense_shapes(config.model)) + dense * (4 + half % 4),
        table=_with_state(optimizer.table, softmax_shapes(config.model, shard)),
        activations=recurrent + softmax + 16 * words * encoder.channels * (1 + encoder.highways),
    )


def _with_state(optimizer: optax.GradientTransformation, shapes: dict[str, tuple[int, ...]]) -> int:
    """Returns the bytes of some weights and of their optimiser state."""
    weights = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in shapes.items()}
    arrays = jax.tree.leaves((weights, jax.eval_shape(optimizer.init, weights)))
    return sum(x.size * x.dtype.itemsize for x in arrays)


def _bytes_sent(shape: BatchShape, dense: int) -> int:
    """A ring all-reduce of the dense gradients, and one round of table rows each way."""
    others = shape.devices - 1
    row = 4 * (shape.config.model.lstm.dim + 2)  # with its bias and its request
    return round(
        2 * 4 * dense * others / shape.devices + 2 * others * shape.exchange_capacity * row
    )


def _step_seconds(shape: BatchShape, target: Target, dense: int, exchanged: int) -> float:
    chip, lstm = target.chip, shape.config.model.lstm
    utilisation = _MEASURED_UTILISATION if target.name == "local" else _ASSUMED_UTILISATION
    arithmetic = shape.flops / target.chips / (utilisation * chip.flops_per_s)
    # With few rows, a chip waits for the recurrent weights, read at each position in both passes.
    recurrent = 2 * lstm.layers * 5 * lstm.cells * lstm.dim * 2
    reading = (2 * shape.config.train.unroll * recurrent + 20 * dense) / chip.memory_bytes_per_s
    return max(arithmetic, reading) + exchanged / chip.link_bytes_per_s


def _advice(memory: _Memory) -> str:
    return max(
        (memory.activations, "Raise cluster.microbatches, which leaves the result as it is."),
        (memory.table, "Use more chips, or prepare the corpus with a lower --max-vocab."),
        (memory.weights, "Lower model.lstm.cells or model.lstm.dim: every chip holds them whole."),
    )[1]
