"""Keeping a mirror up to date in the background, so that training never waits for the store."""

import logging
import threading
import time
from collections.abc import Callable

from bilm_jax.errors import BilmError, UnavailableError
from bilm_jax.io.paths import PathLike, locate
from bilm_jax.runs.mirror import ownership, transfers
from bilm_jax.runs.mirror.ownership import Owner
from bilm_jax.runs.mirror.transfers import Checkpoint, Sizes
from bilm_jax.runs.run import COMMIT_FILE
from bilm_jax.runtime.signals import raise_caught_signal

_LOOK_EVERY_S = 2.0

log = logging.getLogger(__name__)


class Mirror:
    """Only the process that has the folder's lease may make one."""

    def __init__(self, folder: PathLike, url: str, lease_s: float) -> None:
        """First restores whatever the mirror has and the folder lacks."""
        self._folder = locate(folder)
        self._mirror = locate(url)
        self.is_taken_over = False
        self._is_failing = False
        self._sent: dict[str, object] = {}
        self._present: dict[Checkpoint, Sizes] | None = None
        self._owner = self._restore()

        self._closed = threading.Event()
        self._small_files_lock = threading.Lock()
        self._checkpoints_lock = threading.Lock()
        # The small files hold the heartbeat, which must not queue behind a checkpoint.
        self._repeat(self._upload_small_files, min(15.0, lease_s / 4))
        self._repeat(self._upload_checkpoints, _LOOK_EVERY_S)

    def catch_up(self, patience_s: float) -> None:
        """Returns once the mirror is whole. While the store fails, it tries for `patience_s`."""
        log.info(f"Waiting for the last upload to {self._mirror}")
        deadline = time.monotonic() + patience_s
        while not (self._try(self._upload_checkpoints) and self._try(self._upload_small_files)):
            if self.is_taken_over:
                raise self._taken_over()
            if time.monotonic() >= deadline:
                raise UnavailableError(
                    f"{self._mirror} lacks the latest of {self._folder}, so keep this machine. "
                    "Once the store answers, the same command uploads the rest."
                )
            raise_caught_signal()
            time.sleep(_LOOK_EVERY_S)

    def close(self) -> None:
        """Call this once the lease is released, so that the mirror says how the job has ended."""
        self._closed.set()
        if not self._is_failing:
            self._try(self._upload_small_files)

    def _upload_small_files(self) -> None:
        with self._small_files_lock:
            self._require_ownership()
            transfers.upload_small_files(self._folder, self._mirror, self._sent)
        if self._is_failing and self._present is not None:
            log.info(f"The mirror {self._mirror} answers again.")
            self._is_failing = False

    def _restore(self) -> Owner:
        try:
            owner = ownership.take_over(self._folder, self._mirror)
            fetched = transfers.download_what_is_ahead(self._folder, self._mirror)
            owner.write_to(self._mirror)
        except UnavailableError:
            if (earlier := ownership.has_written_before(self._folder, self._mirror)) is None:
                raise
            log.warning(f"{self._mirror} does not answer. The job goes on from this disk.")
            return earlier
        owner.write_to(self._folder)
        if fetched:
            log.info(f"Restored {len(fetched)} checkpoints from {self._mirror}")
        return owner

    def _upload_checkpoints(self) -> None:
        """Nothing is pruned until the checkpoints that replace it are whole."""
        with self._checkpoints_lock:
            present = self._present
            self._present = None  # after a failure, only a listing can tell
            if present is None:
                present = transfers.checkpoints_in(self._mirror)

            local = transfers.checkpoints_in(self._folder)
            for checkpoint in sorted(local, key=lambda x: -x.step):
                if local[checkpoint] != present.get(checkpoint):
                    self._require_ownership()
                    present[checkpoint] = transfers.upload_checkpoint(
                        self._folder,
                        self._mirror,
                        checkpoint,
                        present.get(checkpoint, {}),
                        before_commit=self._upload_small_files,
                    )

            lagging = {x.run for x in local if COMMIT_FILE not in present[x]}
            for checkpoint in present.keys() - local.keys():
                if checkpoint.run not in lagging and transfers.is_pruned(self._folder, checkpoint):
                    self._require_ownership()
                    transfers.remove_checkpoint(self._mirror, checkpoint, present.pop(checkpoint))
            self._present = present

    def _require_ownership(self) -> None:
        if Owner.of(self._mirror) != self._owner:
            self.is_taken_over = True
            raise self._taken_over()

    def _taken_over(self) -> BilmError:
        return BilmError(
            f"Another job has taken over {self._mirror}, or it was removed, so it no longer "
            f"mirrors {self._folder}."
        )

    def _repeat(self, upload: Callable[[], None], every_s: float) -> None:
        def repeat() -> None:
            while not self._closed.wait(every_s) and not self.is_taken_over:
                self._try(upload)

        threading.Thread(target=repeat, name="mirror", daemon=True).start()

    def _try(self, upload: Callable[[], None]) -> bool:
        try:
            upload()
        except (OSError, BilmError) as error:
            if not self._is_failing:
                log.warning(f"The mirror {self._mirror} is falling behind. {error}")
            self._is_failing = True
            return False
        return True
