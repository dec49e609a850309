"""A job's hold on its folder: process 0 has the lease, and keeps the mirror if there is one."""

import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass

from bilm_jax.errors import BilmError, UnavailableError
from bilm_jax.runs.lease import Lease, read_status
from bilm_jax.runs.mirror.mirror import Mirror
from bilm_jax.runs.run import Run
from bilm_jax.runtime import processes
from bilm_jax.training.policy import RunState

# The other processes wait 15 minutes for process 0 to finish.
_PATIENCE_S = 600

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hold:
    lease: Lease
    mirror: Mirror | None

    @property
    def stop_requested(self) -> bool:
        return self.lease.stop_requested or bool(self.mirror and self.mirror.is_taken_over)

    def end(self, state: RunState, **status: float | None) -> None:
        """The job counts as running until its last upload, so `bilm stop` waits for that too."""
        try:
            if self.mirror:
                self.mirror.catch_up(_PATIENCE_S if state == "finished" else 0)
        except UnavailableError as error:
            if state == "finished":  # a launcher then restarts the job, which uploads the rest
                raise
            log.error(error)
        self.lease.update(state=state, **status)


@contextlib.contextmanager
def hold(run: Run, lease_s: float, mirror_url: str | None) -> Iterator[Hold | None]:
    """Gives `None` on every process but the first. The folder is restored before any goes on."""
    is_leader = processes.is_leader()
    lease = processes.together(lambda: Lease(run, lease_s) if is_leader else None)
    mirror = None
    try:
        job = processes.gather(lease.job if lease else "")[0]
        processes.together(lambda: _look_for(job, run, lease_s))
        if mirror_url:
            mirror = processes.together(
                lambda: Mirror(run.path, mirror_url, lease_s) if is_leader else None
            )
        yield Hold(lease, mirror) if lease else None
    finally:
        if lease:
            lease.release()
        if mirror:
            mirror.close()


def _look_for(job: str, run: Run, lease_s: float) -> None:
    deadline = time.monotonic() + lease_s  # a network file system may show the lease late
    while read_status(run).get("job") != job:
        if time.monotonic() > deadline:
            raise BilmError(
                f"{run.path} is not the folder that process 0 writes to. All hosts must share "
                "--out: use a network file system or gs://."
            )
        time.sleep(0.5)
