"""Turns the loop's events into records, for the run's files, the terminal and the user's code."""

import logging
import math
import time
from collections.abc import Callable, Sequence

import jax

from bilm_jax.ops.compute import Compute
from bilm_jax.ops.speed import matmul_rate
from bilm_jax.runs.lease import Lease
from bilm_jax.runs.run import Record
from bilm_jax.training.callbacks.files import MetricsFiles
from bilm_jax.training.callbacks.profiler import Profile
from bilm_jax.training.callbacks.progress import Progress
from bilm_jax.training.callbacks.trackers import open_trackers
from bilm_jax.training.job import Job
from bilm_jax.training.loop import Listener, Perplexities, Step
from bilm_jax.training.policy import Position

log = logging.getLogger(__name__)


class Reporter(Listener):
    def __init__(
        self,
        job: Job,
        lease: Lease,
        step: int,
        flops_per_step: float,
        compute: Compute,
        callbacks: Sequence[Callable[[Record], object]],
    ) -> None:
        config, self._course = job.record.config, job.record.course
        self._lease, self._every = lease, config.log.every_steps
        self._tokens, self._flops = config.train.tokens_per_step, flops_per_step
        self.files = MetricsFiles(job.run, step, config.log.tensorboard)
        self._trackers = open_trackers(job.run, job.record)
        self._callbacks: list[Callable[[Record], object]] = [*self._trackers, *callbacks]
        self._progress = Progress(step, self._course, self._tokens)
        self._profile = Profile(job.run, config.log.profile_steps)
        # CPU devices in one process share its cores.
        units = jax.device_count() if compute.accelerator else jax.process_count()
        self._matmul_rate = units * matmul_rate(compute)
        self._unlogged: Record | None = None
        lease.update(step=step, steps=self._course.total_steps)

    def started(self, step: int) -> None:
        self._profile.after(step)
        self._restart_clock(step)

    def stepped(self, at: Position, result: Step) -> None:
        steps_per_s = (at.step - self._since[0]) / (time.perf_counter() - self._since[1])
        self._unlogged = {
            "step": at.step,
            "tokens": self._course.tokens(at.step),
            "loss": result.loss,
            "grad_norm": result.grad_norm,
            "learning_rate": result.learning_rate,
            "elapsed_s": at.elapsed_s,
            "skipped_steps": at.skipped_steps,
            "tokens_per_s": steps_per_s * self._tokens,
            "tflops_per_s": steps_per_s * self._flops / 1e12,
            "utilisation": steps_per_s * self._flops / self._matmul_rate,
        }
        self._profile.after(at.step)
        self._lease.update(step=at.step, tokens_per_s=steps_per_s * self._tokens)
        if at.step % self._every == 0:
            self._log_step()
        else:
            self._progress.show(self._unlogged, logged=False)

    def ending(self) -> None:
        self._log_step()

    def saving(self) -> None:
        self.files.flush()

    def evaluated(self, step: int, main: Perplexities, mixed: dict[str, Perplexities]) -> None:
        log.info(
            f"step {step}: held-out perplexity {main.both:,.1f} "
            f"(forward {main.forward:,.1f}, backward {main.backward:,.1f})"
            + "".join(f"; on {name} {found.both:,.1f}" for name, found in mixed.items())
        )
        self._publish(
            {
                "step": step,
                "heldout_perplexity": main.both,
                "heldout_forward_perplexity": main.forward,
                "heldout_backward_perplexity": main.backward,
                **{f"heldout_perplexity/{name}": found.both for name, found in mixed.items()},
            }
        )

    def close(self) -> None:
        self._profile.stop()
        self._progress.close()
        self.files.close()
        for tracker in self._trackers:
            tracker.close()

    def _log_step(self) -> None:
        if record := self._unlogged:
            if memory := jax.local_devices()[0].memory_stats():
                record["peak_device_gb"] = memory["peak_bytes_in_use"] / 1e9
            self._progress.show(record, logged=True)
            self._publish(record)
            self._unlogged = None

    def _publish(self, record: Record) -> None:
        record = {key: x if math.isfinite(x) else None for key, x in record.items()}
        self.files.write(record)
        for callback in self._callbacks:
            callback(dict(record))
        self._restart_clock(record["step"])

    def _restart_clock(self, step: int) -> None:
        """Speed is measured from here, so that it leaves out compiling and evaluating."""
        self._since = step, time.perf_counter()
