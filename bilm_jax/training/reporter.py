"""The leading process's account of a run: metrics, progress and status. Others keep none."""

import logging
import time
from typing import Any

import jax

from bilm_jax.cluster.speed import product_rate
from bilm_jax.config.schema import Config
from bilm_jax.model.compute import Compute
from bilm_jax.storage.ownership import Ownership
from bilm_jax.storage.run import Run
from bilm_jax.training.metrics import Metrics
from bilm_jax.training.profiling import Profile
from bilm_jax.training.progress import Progress

log = logging.getLogger(__name__)


class Reporter:
    def __init__(
        self,
        run: Run,
        ownership: Ownership,
        config: Config,
        step: int,
        steps_per_epoch: int,
        flops_per_step: float,
        compute: Compute,
    ) -> None:
        self._ownership, self._every = ownership, config.log.every_steps
        self._tokens, self._flops = config.train.tokens_per_step, flops_per_step
        self._total = config.train.total_steps(steps_per_epoch)
        self.metrics = Metrics(run, step, config.log.tensorboard)
        self._progress = Progress(step, self._total, steps_per_epoch, self._tokens)
        self.profile = Profile(run, config.log.profile_steps)
        # CPU devices in one process share its cores.
        units = jax.device_count() if compute.accelerator else jax.process_count()
        self._product_rate = units * product_rate(compute)
        self._latest: dict[str, Any] | None = None
        ownership.update(step=step, steps=self._total)
        self.restart_clock(step)

    def restart_clock(self, step: int) -> None:
        """Speed is measured from here, so that it leaves out compiling and evaluating."""
        self._since = step, time.perf_counter()

    def step(self, step: int, facts: dict[str, Any]) -> None:
        steps_per_s = (step - self._since[0]) / (time.perf_counter() - self._since[1])
        self._latest = {"step": step, "tokens": step * self._tokens, **facts}
        self._latest["tokens_per_s"] = steps_per_s * self._tokens
        self._latest["tflops_per_s"] = steps_per_s * self._flops / 1e12
        self._latest["utilisation"] = steps_per_s * self._flops / self._product_rate
        self.profile.after(step)
        self._ownership.update(step=step, tokens_per_s=steps_per_s * self._tokens)
        if step % self._every == 0:
            self.log_latest()
        else:
            self._progress.show(self._latest, logged=False)

    def log_latest(self) -> None:
        if self._latest is not None:
            if memory := jax.local_devices()[0].memory_stats():
                self._latest["peak_device_gb"] = memory["peak_bytes_in_use"] / 1e9
            self.metrics.write(self._latest)
            self._progress.show(self._latest, logged=True)
            self.restart_clock(self._latest["step"])
            self._latest = None

    def evaluation(self, step: int, both: float, forward: float, backward: float) -> None:
        log.info(
            f"step {step}: held-out perplexity {both:,.1f} "
            f"(forward {forward:,.1f}, backward {backward:,.1f})"
        )
        self.metrics.write(
            {
                "step": step,
                "heldout_perplexity": both,
                "heldout_forward_perplexity": forward,
                "heldout_backward_perplexity": backward,
            }
        )

    def close(self) -> None:
        self.profile.stop()
        self._progress.close()
        self.metrics.close()
