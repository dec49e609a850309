"""Where an unfinished `finetune` stands, kept in the cache after each epoch."""

import json
import logging
import zipfile
import zlib
from dataclasses import asdict, replace
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from bilm_jax.io.cache import cache_folder
from bilm_jax.io.manifests import digest
from bilm_jax.io.paths import PathLike, locate
from bilm_jax.tasks.scorers.counts import Assessment
from bilm_jax.tasks.task_model import TaskModel

log = logging.getLogger(__name__)


class Progress(NamedTuple):
    epoch: int
    """The number that are done."""
    model: TaskModel
    optimizer: list[PyTree]
    first_loss: float | None


class Best(NamedTuple):
    epoch: int
    model: TaskModel
    valid: Assessment | None


class Checkpoint:
    """One file for each `out`. It is used only by a job with the same start and `inputs`."""

    def __init__(self, out: PathLike, start: Progress, inputs: object, tunes_bilm: bool) -> None:
        self._path = cache_folder("finetune") / f"{digest(str(locate(out)))[:16]}.npz"
        self._start = start
        self._tunes_bilm = tunes_bilm
        model = start.model
        arrays = jax.tree.leaves([model.weights, model.bilm and model.bilm.weights])
        self._job = digest([inputs, asdict(model.spec), [zlib.crc32(x.tobytes()) for x in arrays]])

    def save(self, latest: Progress, best: Best) -> None:
        about = json.dumps([self._job, latest.epoch, latest.first_loss, best.epoch, best.valid])
        draft = self._path.with_suffix(".draft")
        try:
            with draft.open("wb") as file:
                np.savez(file, *jax.tree.leaves(self._arrays(latest, best.model)), about=about)
        except OSError as error:
            draft.unlink(missing_ok=True)
            cause = f"{error.strerror}. Each epoch is kept in the cache, which BILM_CACHE can move"
            raise OSError(error.errno, cause, str(self._path.parent)) from None
        draft.replace(self._path)

    def restore(self) -> tuple[Progress, Best]:
        """Gives the start itself if there is nothing to resume."""
        try:
            with self._path.open("rb") as file, np.load(file) as stored:
                job, *about = json.loads(str(stored["about"]))
                if job == self._job:
                    return self._restored(stored, *about)
            log.warning("An unfinished job for this --out had other inputs, so this starts anew.")
        except FileNotFoundError:
            pass
        except (zipfile.BadZipFile, EOFError, KeyError, ValueError):
            log.warning(f"{self._path} is damaged, so this job starts anew.")
        return self._start, Best(0, self._start.model, None)

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)

    def _restored(
        self, stored: PyTree, epoch: int, first_loss: float, best_epoch: int, valid: list | None
    ) -> tuple[Progress, Best]:
        blanks, structure = jax.tree.flatten(self._arrays(self._start, self._start.model))
        leaves = [stored[f"arr_{i}"] for i in range(len(blanks))]
        optimizer, latest, best = jax.tree.unflatten(structure, leaves)
        log.info(f"Resuming after epoch {epoch}")
        return (
            Progress(epoch, self._model(*latest), optimizer, first_loss),
            Best(best_epoch, self._model(*best), Assessment(*valid) if valid else None),
        )

    def _arrays(self, latest: Progress, best: TaskModel) -> PyTree:
        models = [
            (x.weights, x.bilm.weights if x.bilm and self._tunes_bilm else None)
            for x in (latest.model, best)
        ]
        return [latest.optimizer, *models]

    def _model(self, weights: PyTree, tuned: PyTree) -> TaskModel:
        bilm = self._start.model.bilm
        if bilm and tuned:
            bilm = replace(bilm, weights=tuned)
        return replace(self._start.model, weights=weights, bilm=bilm)
