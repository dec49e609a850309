"""Saving in the background, keeping the right checkpoints, and restoring the newest sound one."""

import contextlib
import logging
import math
import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax

from bilm_jax.errors import BilmError, DamagedError
from bilm_jax.runs.checkpoints import Checkpoints, explain_failed_save
from bilm_jax.runs.run import Run, best_step
from bilm_jax.runtime.processes import gather, is_leader, together
from bilm_jax.runtime.watchdog import Watchdog
from bilm_jax.training.state import StateLayout, TrainState

# A background save needs a copy of the state. On CPU that is a second one in the same memory.
_MOST_BYTES_TO_COPY_ON_CPU = 2 << 30

log = logging.getLogger(__name__)


class Saver:
    """All processes call its methods together."""

    def __init__(self, run: Run, layout: StateLayout, watchdog: Watchdog, keep: int) -> None:
        self._run, self._layout, self._watchdog, self._keep = run, layout, watchdog, keep
        self._checkpoints = Checkpoints(run)
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    def restore(self) -> tuple[TrainState, dict[str, Any]] | None:
        if is_leader():
            self._checkpoints.clear_unfinished()
        damaged: dict[int, DamagedError] = {}
        for step in reversed(gather(self._run.steps())[0]):
            try:
                restored = self._restore(step)
            except DamagedError as error:
                damaged[step] = error
                continue
            for bad, problem in damaged.items() if is_leader() else ():
                aside = self._checkpoints.set_aside(bad)
                log.warning(f"{problem} It is damaged, and was set aside as {aside.name}.")
            if damaged:
                log.warning(f"Going back to the checkpoint of step {step}.")
            return restored
        if damaged:
            raise BilmError(
                f"Every checkpoint is damaged. {damaged[max(damaged)]} Restore "
                f"{self._run.checkpoints} from a copy, or move it away to start again."
            )
        return None

    def save(
        self,
        state: TrainState,
        step: int,
        metadata: dict[str, float],
        perplexities: dict[int, float],
    ) -> None:
        """Returns as soon as `state` may change. Older checkpoints go once this one is whole."""
        self.wait()
        path = self._checkpoints.path(step)

        def finish(wait: Callable[[], None]) -> None:
            try:
                with self._watchdog.expect_change(
                    f"saving {path}", lambda: self._checkpoints.bytes_written(step)
                ):
                    wait()
                self.prune(perplexities)
            except BaseException as error:
                self._error = explain_failed_save(path, error)

        try:
            with self._watchdog.expect("starting a save"):
                copy, arrays = self._has_room_for_a_copy, self._layout.to_stored(state)
                wait = self._checkpoints.start_save(step, arrays, metadata, copy)
        except Exception as error:
            raise explain_failed_save(path, error) from error
        self._thread = threading.Thread(target=finish, args=[wait], name="save", daemon=True)
        self._thread.start()
        if not copy and jax.default_backend() == "cpu":  # where Orbax reads the state in place
            self.wait()

    def check(self) -> None:
        if self._error is not None:
            raise self._error

    def join(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def wait(self) -> None:
        self.join()
        self.check()

    def prune(self, perplexities: dict[int, float]) -> None:
        """Keeps the last few, and the one with the best held-out perplexity."""
        if is_leader():
            steps = self._run.steps()
            kept = {*steps[-self._keep :], best_step(perplexities, steps)}
            for step in steps:
                if step not in kept:
                    self._checkpoints.delete(step)

    @cached_property
    def _has_room_for_a_copy(self) -> bool:
        """It is decided at the first save, when the step has shown how much memory it needs."""
        arrays = jax.tree.leaves(self._layout.abstract)
        if (memory := jax.local_devices()[0].memory_stats()) is None:
            return sum(x.size * x.dtype.itemsize for x in arrays) <= _MOST_BYTES_TO_COPY_ON_CPU
        own = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays)
        # Twice, since a sharded table is first put in vocabulary order.
        return all(gather(memory["peak_bytes_in_use"] + 2 * own < memory["bytes_limit"]))

    def _restore(self, step: int) -> tuple[TrainState, dict[str, Any]]:
        """Damage must show twice, since a network or a stale mount can also garble one read."""
        with contextlib.suppress(DamagedError):
            return self._read(step)
        return self._read(step)

    def _read(self, step: int) -> tuple[TrainState, dict[str, Any]]:
        checkpoints, shapes = self._checkpoints, self._layout.stored_shapes()
        metadata, arrays = together(
            lambda: (checkpoints.metadata(step), checkpoints.read(step, shapes)), DamagedError
        )
        together(lambda: checkpoints.verify(step, arrays, metadata["checksums"]), DamagedError)
        return self._layout.from_stored(arrays), metadata
