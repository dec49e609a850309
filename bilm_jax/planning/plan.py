"""What a run will need on a target, before anyone pays for it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bilm_jax.config.keys import override
from bilm_jax.config.schema import Config
from bilm_jax.corpus.rows import Ids, RowReader
from bilm_jax.corpus.store import Corpus
from bilm_jax.errors import BilmError, is_out_of_memory
from bilm_jax.ops.compute import Compute, compute_for
from bilm_jax.parallel.exchange import Capacity
from bilm_jax.planning import timing
from bilm_jax.planning.arithmetic import count_collectives, count_memory
from bilm_jax.planning.compiled import compile_step, memory_needed
from bilm_jax.planning.counted_kernels import counted_kernels, gradient_kernels, update_kernels
from bilm_jax.planning.hlo import Collective, Program
from bilm_jax.planning.kernels import compiled_kernels
from bilm_jax.planning.targets import Chip, Target
from bilm_jax.text.characters import Spellings
from bilm_jax.training.start.settings import check_devices, check_negatives, resolve
from bilm_jax.training.step.shape import BatchShape, Sampler

BENCHMARK_WORDS, BENCHMARK_TOKENS = 793_471, 768_648_884 + 30_301_028
_LOW_EFFICIENCY = 0.7
_EFFICIENT_ROWS = 384  # with fewer, much of a step goes to moving the weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    target: str
    chips: int
    rows_per_chip: int
    vocabulary: int
    memory_per_chip: int
    memory_source: str
    """`compiler` or `estimate`. The bytes sent have the same source."""
    memory_limit: int
    fits: bool
    advice: str | None
    flops_per_step: float
    bytes_sent_per_chip: int
    overlapped_fraction: float
    """The fraction of those bytes whose collective has a matmul between its start and its end."""
    table_rows_updated: int
    """By each chip, padding included."""
    collectives: list[Collective] | None
    time_loops: int | None
    steps: int
    estimated_compute_s: float
    estimated_network_wait_s: float
    estimated_input_s: float
    """A host's time for a batch. It makes batches while the chips work."""
    estimated_efficiency: float
    """Tokens per second and chip, against one chip that takes the same steps alone."""
    estimated_tokens_per_s: float
    estimated_hours: float
    """Start-up included."""
    warnings: list[str]
    kernels: list[timing.KernelTime]
    """What `estimated_compute_s` is the sum of, longest first."""
    kernels_source: str
    """`compiler` or `estimate`. Only a GPU's compiled program is read for its kernels."""


def plan(config: Config, target: Target, corpus: Corpus | None) -> Plan:
    """With no corpus, this assumes the benchmark's sizes."""
    check_devices(config, target.chips)
    tokens, chip = config.train.tokens_per_step, target.chip
    steps_per_epoch = (corpus.train.targets if corpus else BENCHMARK_TOKENS) // tokens
    if not steps_per_epoch:
        raise BilmError("The corpus has fewer tokens than one batch. Lower train.global_batch.")
    config, vocabulary = resolve(config, config.train.total_steps(steps_per_epoch)), BENCHMARK_WORDS
    sample, spellings = _made_up_text(config)
    if corpus:
        sample = RowReader(corpus.train, config.train, config.seed).sample
        spellings, vocabulary = corpus.train.spellings, len(corpus.vocabulary)
    check_negatives(config, vocabulary)
    shape = BatchShape.fitting(sample, spellings, config, vocabulary, target.chips)
    compute = Compute("float32" if config.train.precision == "float32" else "bfloat16", True)
    if target.devices:
        compute = compute_for(target.devices[0], config.train.precision, config.cluster.lstm)
    counted = count_memory(shape, compute)
    memory, program = _compile(shape, spellings, target, compute, counted.total)
    found = program.collectives(target.chips) if program else None
    usual = [x for x in found or count_collectives(shape, compute) if x.in_every_step]
    sent = sum(x.bytes_sent for x in usual)

    gpu_program = program if target.is_gpu else None
    kernels = compiled_kernels(gpu_program) if gpu_program else counted_kernels(shape, compute)
    compute_s = timing.compute_seconds(chip, compute.dtype, kernels)
    flops = max(program.matmul_flops() if program else 0, shape.flops / target.chips)
    wait_s = timing.waiting_seconds(usual, chip.links, target.chips, compute_s / flops)
    input_s = tokens * min(1, chip.host_chips / target.chips) / timing.HOST_TOKENS_PER_S
    step_s = max(compute_s + wait_s, input_s)
    steps = config.train.total_steps(steps_per_epoch)
    efficiency = _useful_fraction(shape, sample, spellings, chip, compute) * (compute_s / step_s)
    return Plan(
        target=target.name,
        chips=target.chips,
        rows_per_chip=shape.rows,
        vocabulary=vocabulary,
        memory_per_chip=memory,
        memory_source="compiler" if program else "estimate",
        memory_limit=int(chip.memory),
        fits=memory <= chip.memory,
        advice=None if memory <= chip.memory else counted.advice,
        flops_per_step=shape.flops,
        bytes_sent_per_chip=sent,
        overlapped_fraction=sum(x.bytes_sent for x in usual if x.ends_at > x.starts_at)
        / (sent or 1),
        table_rows_updated=shape.capacity.served,
        collectives=found,
        time_loops=len(program.time_loops()) if program else None,
        steps=steps,
        estimated_compute_s=compute_s,
        estimated_network_wait_s=wait_s,
        estimated_input_s=input_s,
        estimated_efficiency=efficiency,
        estimated_tokens_per_s=tokens / step_s,
        estimated_hours=(timing.START_UP_S + steps * step_s) / 3600,
        warnings=_warnings(shape, efficiency, compute_s, wait_s, input_s),
        kernels=timing.kernel_times(chip, compute.dtype, kernels),
        kernels_source="compiler" if gpu_program else "estimate",
    )


def _compile(
    shape: BatchShape, spellings: Spellings, target: Target, compute: Compute, counted: int
) -> tuple[int, Program | None]:
    """Returns the memory that a chip needs, and the program if there is a compiler for it."""
    if not target.devices:
        extra = "plan-gpu" if target.is_gpu else "tpu"
        log.warning(
            f"Without the `{extra}` extra the step cannot be compiled. Memory and traffic are "
            "counted from its shapes, and none of the traffic is taken to overlap with compute."
        )
        return counted, None
    log.info(f"Compiling the step for {target.name}; at full size this takes a minute or more")
    try:
        compiled = compile_step(shape, spellings, target.devices, compute)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        log.warning(str(error).partition("\n")[0])
        return max(counted, int(target.chip.memory) + 1), None
    return memory_needed(compiled), Program(compiled.as_text() or "")


def _useful_fraction(
    shape: BatchShape, sample: Sampler, spellings: Spellings, chip: Chip, compute: Compute
) -> float:
    """The time in which one chip would compute the whole step, over the time that all chips spend.
    The lone chip updates the weights once, and takes the rows in microbatches of a good size."""
    if shape.devices == 1:
        return 1.0
    batch = shape.config.train.global_batch
    rows = max(shape.microbatch_rows, min(batch, _EFFICIENT_ROWS))
    config = override(shape.config, {"train.global_batch": rows, "cluster.microbatches": 1}, "plan")
    microbatch = BatchShape.fitting(sample, spellings, config, shape.vocabulary, 1)
    all_words = shape.devices * shape.capacity.served
    whole = replace(shape, devices=1, capacity=Capacity(all_words, all_words))
    seconds = partial(timing.compute_seconds, chip, compute.dtype)
    alone_s = batch / rows * seconds(gradient_kernels(microbatch, compute))
    alone_s += seconds(update_kernels(whole, compute))
    # The two shapes come from different samples of the text, which may put this a little over 1.
    return min(1.0, alone_s / (shape.devices * seconds(counted_kernels(shape, compute))))


def _warnings(
    shape: BatchShape, efficiency: float, compute_s: float, wait_s: float, input_s: float
) -> list[str]:
    warnings = []
    if input_s > compute_s + wait_s:
        warnings.append("The chips may wait for their host, at the rate of two of its cores.")
    if efficiency < _LOW_EFFICIENCY:
        warnings.append(
            f"More chips buy little here: these {shape.devices} do the work of "
            f"{efficiency * shape.devices:.1f}. Each has {shape.rows} rows, and waits for the "
            f"network for {wait_s / (compute_s + wait_s):.0%} of a step. Use fewer chips, or a "
            "larger train.global_batch."
        )
    return warnings


def _made_up_text(config: Config) -> tuple[Sampler, Spellings]:
    """Words that repeat, and are as long, about as the benchmark's are."""
    chance = 1 / (np.arange(50_000) + 2.0)
    lengths = 1 + np.random.default_rng(0).poisson(np.minimum(0.7 * np.log(2 / chance), 6.2))

    def sample(rows: int, count: int) -> Sequence[Ids]:
        shape = count, 2, config.train.unroll, rows
        return list(np.random.default_rng(1).choice(len(chance), shape, p=chance / chance.sum()))

    return sample, Spellings.of(["a" * length for length in lengths])
