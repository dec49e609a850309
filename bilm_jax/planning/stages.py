"""The minutes of each stage of `launch/node.sh`, from a bare machine to an exported model.

All are estimates. Each says what it rests on, since most of these rates are assumed.
"""

import math
from dataclasses import dataclass

from bilm_jax.planning.memory import StateBytes
from bilm_jax.planning.targets import Target
from bilm_jax.training.step.flops import lstm_flops
from bilm_jax.training.step.shape import BatchShape

# Measured on an H100's host.
COMPILE_S = 43
START_S = 25
# Measured on two cores.
_PREPARED_TOKENS_PER_S = 5.4e6
# Assumed.
_INSTALL_S = 120
_DOWNLOAD_BYTES_PER_S = 50e6
_DISK_BYTES_PER_S = 500e6
_TO_HOST_BYTES_PER_S = 2e9
_SCORED_TOKENS_PER_S = 200e3  # the host lays the text out, and fetches every window's result

_ARCHIVE_BYTES = 1.8e9
_SHARD_TARGETS = 160_000  # in each of the benchmark's 50 held-out shards


@dataclass(frozen=True)
class Stage:
    name: str
    estimated_minutes: float
    basis: str


def estimate_stages(
    shape: BatchShape, target: Target, dtype: str, corpus_tokens: int, steps: int, step_s: float
) -> list[Stage]:
    """It takes the config's length to be the right one, so that one cool-down ends the training."""
    config = shape.config
    checkpoint_bytes = StateBytes.on_a_chip(shape, chips=1).total
    write_s = checkpoint_bytes / _DISK_BYTES_PER_S
    hosts = math.ceil(target.chips / target.chip.host_chips)
    pause_s = checkpoint_bytes / hosts / _TO_HOST_BYTES_PER_S

    evaluations = math.ceil(steps / config.eval.every_steps) if config.eval.every_steps else 0
    evaluated = min(config.eval.max_targets or _SHARD_TARGETS, _SHARD_TARGETS)
    saves = max(
        math.ceil(steps / (config.checkpoint.every_steps or steps)),
        math.ceil(steps * step_s / 60 / (config.checkpoint.every_minutes or math.inf)),
    )
    seconds = {
        "install": (_INSTALL_S, "assumed"),
        "prepare": (
            _ARCHIVE_BYTES / _DOWNLOAD_BYTES_PER_S + corpus_tokens / _PREPARED_TOKENS_PER_S,
            f"a download at an assumed {_DOWNLOAD_BYTES_PER_S / 1e6:.0f} MB/s, and the rate of "
            "`bilm prepare` on two cores",
        ),
        "check": (
            START_S + COMPILE_S + 2 * write_s,
            "`bilm doctor` starts, compiles, saves and restores",
        ),
        "start-up": (START_S + COMPILE_S, "as measured on one H100, with nothing cached"),
        "training": (steps * step_s, f"{steps:,} steps of {1e3 * step_s:,.1f} ms"),
        "evaluations": (
            evaluations * evaluated * _scoring_seconds(shape, target, dtype),
            f"{evaluations:,} of {evaluated:,} targets",
        ),
        "saves": (
            saves * pause_s + write_s,
            f"{saves:,} of {checkpoint_bytes / 1e9:.1f} GB; training waits for the copy to the "
            "host, and the job for the last write",
        ),
        "test": (
            START_S + write_s + 51 * _SHARD_TARGETS * _scoring_seconds(shape, target, "float32"),
            "`bilm eval` of the test shard and of all 50, in float32",
        ),
        "export": (
            START_S + 2 * write_s,
            f"a disk of an assumed {_DISK_BYTES_PER_S / 1e6:.0f} MB/s",
        ),
    }
    return [Stage(name, time / 60, basis) for name, (time, basis) in seconds.items()]


def _scoring_seconds(shape: BatchShape, target: Target, dtype: str) -> float:
    """For one target. All chips share the full softmax, and one of them runs the LSTMs."""
    lstm = shape.config.model.lstm
    softmax_flops = 2 * 2 * lstm.dim * shape.vocabulary
    flops = lstm_flops(lstm) + softmax_flops / target.chips
    return 1 / _SCORED_TOKENS_PER_S + target.chip.usual_seconds(dtype, flops)
