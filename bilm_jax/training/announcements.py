"""What the log says of a job's settings before it starts: what has changed, and what is unwise."""

import logging

from bilm_jax.config.keys import changes, settings_of
from bilm_jax.runs.run import Run, RunRecord
from bilm_jax.training.branching import branch_command

log = logging.getLogger(__name__)


def announce(run: Run, record: RunRecord, data: str) -> None:
    """Call this before `record` replaces what the run has stored."""
    steps = run.steps()
    if run.exists() and not steps:
        log.info("The run has no checkpoint, so it starts anew, with this command's settings.")
    if steps or record.parent:
        before = run if steps or not record.parent else Run(record.parent.run)
        old = settings_of(config := before.read().config)
        for key, value in changes(config, record.config).items():
            log.info(f"Changed {key} from {old[key]} to {value}")
    if record.mix:
        log.info("Mixture: " + ", ".join(f"{x.name} {x.weight:g}" for x in record.course.shares))

    optimizer, length = record.config.optimizer, record.course.total_steps
    decayed_at = optimizer.decay_start + (optimizer.decay_steps or 0)
    if steps and optimizer.decay_to < 1 and length > max(decayed_at, steps[-1]):
        command = branch_command(run, data, steps[-1], [f"train.steps={length}"], "longer")
        log.warning(
            f"The learning rate decays until step {decayed_at:,}, and then stays at "
            f"{optimizer.decay_to:.0%} of its peak until step {length:,}, which gains little. "
            f"A branch stretches the decay over the new length:\n{command}"
        )
