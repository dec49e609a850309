"""A profiler trace of some steps, for TensorBoard or Perfetto."""

import logging

import jax

from bilm_jax.storage.run import Run

log = logging.getLogger(__name__)


class Profile:
    def __init__(self, run: Run, steps: tuple[int, int] | None) -> None:
        self._folder, self._steps, self._tracing = run.path / "profile", steps, False

    def after(self, step: int) -> None:
        if self._steps is None:
            return
        first, last = self._steps
        if step >= last:
            self.stop()
        elif step + 1 >= first and not self._tracing:
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # it would slow the host down, and so change the answer
            jax.profiler.start_trace(str(self._folder), profiler_options=options)
            self._tracing = True

    def stop(self) -> None:
        if self._tracing:
            jax.profiler.stop_trace()
            self._tracing = False
            log.info(f"Wrote a profile to {self._folder}")
