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
from bilm_jax.tasks.epochs import Progress
from bilm_jax.tasks.scores import Scores
from bilm_jax.tasks.task_model import TaskModel

log = logging.getLogger(__name__)


class Best(NamedTuple):
    epoch: int
    model: TaskModel
    scores: Scores | None


class Checkpoint:
    """One file for each `out`. It is used only by a job with the same start and `inputs`."""

    def __init__(self, out: PathLike, start: Progress, inputs: object, tunes_bilm: bool) -> None:
        self._path = cache_folder("finetune") / f"{digest(str(locate(out)))[:16]}.npz"
        self._start, self._tunes_bilm, model = start, tunes_bilm, start.model
        arrays = jax.tree.leaves([model.weights, model.bilm and model.bilm.weights])
        self._job = digest([inputs, asdict(model.spec), [zlib.crc32(x.tobytes()) for x in arrays]])

    def save(self, latest: Progress, best: Best) -> None:
        about = json.dumps([self._job, latest.epoch, best.epoch, best.scores])
        with (draft := self._path.with_suffix(".draft")).open("wb") as file:
            np.savez(file, *jax.tree.leaves(self._arrays(latest, best.model)), about=about)
        draft.replace(self._path)

    def restore(self) -> tuple[Progress, Best]:
        """Gives the start itself if there is nothing to resume."""
        start = self._start
        blanks, structure = jax.tree.flatten(self._arrays(start, start.model))
        try:
            with self._path.open("rb") as file, np.load(file) as stored:
                job, epoch, best_epoch, scores = json.loads(str(stored["about"]))
                if job == self._job:
                    leaves = [stored[f"arr_{i}"] for i in range(len(blanks))]
                    optimizer, *models = jax.tree.unflatten(structure, leaves)
                    latest, best = (self._model(*arrays) for arrays in models)
                    log.info(f"Resuming after epoch {epoch}")
                    return Progress(epoch, latest, optimizer), Best(best_epoch, best, scores)
            log.warning("An unfinished job for this --out had other inputs, so this starts anew.")
        except FileNotFoundError:
            pass
        except (zipfile.BadZipFile, EOFError, KeyError, ValueError):
            log.warning(f"{self._path} is damaged, so this job starts anew.")
        return start, Best(0, start.model, None)

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)

    def _arrays(self, latest: Progress, best: TaskModel) -> PyTree:
        models = [
            (x.weights, x.bilm.weights if x.bilm and self._tunes_bilm else None)
            for x in (latest.model, best)
        ]
        return [latest.optimizer, *models]

    def _model(self, weights: PyTree, tuned: PyTree) -> TaskModel:
        bilm = self._start.model.bilm
        bilm = replace(bilm, weights=tuned) if bilm and tuned else bilm
        return replace(self._start.model, weights=weights, bilm=bilm)
