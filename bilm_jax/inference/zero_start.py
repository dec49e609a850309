"""What a model loses in readers that always start from zeros, as bilm-tf and AllenNLP do."""

import shlex
from typing import NamedTuple

import numpy as np

from bilm_jax.config.keys import flatten
from bilm_jax.corpus.store import is_corpus, read_corpus_manifest
from bilm_jax.errors import BilmError
from bilm_jax.formats.stored_model import StoredModel
from bilm_jax.formats.zero_start import LEAST_COSINE, mean_cosine, trial_sentences
from bilm_jax.inference.model import Model
from bilm_jax.io.paths import locate
from bilm_jax.runs.run import Run

_HARMLESS_RATIO = 1.1
_MOST_PERPLEXITY_RATIO = 1.5
_MENDING_STEPS = 300


class ZeroStartCost(NamedTuple):
    cosine: float
    """Between a word's top-layer vectors from zeros and from the warm state, on average. It is that
    of the direction in which they differ more."""
    perplexity_ratio: float | None
    """From zeros over from the warm state, if the model has its softmax."""

    @property
    def is_large(self) -> bool:
        """Vectors may differ and be no worse, as when the model does not know English."""
        ratio = self.perplexity_ratio
        if ratio is None or _HARMLESS_RATIO < ratio <= _MOST_PERPLEXITY_RATIO:
            return self.cosine < LEAST_COSINE
        return ratio > _MOST_PERPLEXITY_RATIO

    def __str__(self) -> str:
        text = f"top-layer vectors have a mean cosine of {self.cosine:.2f} to the warm state's"
        if self.perplexity_ratio is not None:
            text += f", and perplexity is {self.perplexity_ratio:,.2f} times as high"
        return f"{text}, on four English sentences"


def zero_start_cost(model: Model) -> ZeroStartCost:
    text = trial_sentences(model.stored.tokenizer)
    zero, warm = (np.concatenate([x[-1] for x in model.embed(text, s)]) for s in ("zero", "warm"))
    cosine = mean_cosine(zero, warm)
    if not model.stored.read_softmax:
        return ZeroStartCost(cosine, None)
    scores = [np.concatenate([*model.score(text, x)], axis=1).mean() for x in ("zero", "warm")]
    return ZeroStartCost(cosine, float(np.exp(np.float64(scores[1] - scores[0]))))


def refuse_if_ruined(model: StoredModel, cost: ZeroStartCost) -> None:
    """A model that has no state from its training starts from zeros here too, and loses nothing."""
    if model.start and cost.is_large:
        raise BilmError(
            f"Other readers of HDF5 start from a zero state, which ruins {model.name}: "
            f"{cost}. A native or an ONNX export is not affected. For HDF5, train it briefly with "
            f"resets of the state, and export that run:\n{_mending_command(model)}"
        )


def _mending_command(model: StoredModel) -> str:
    path = locate(model.name)
    run = Run(path.parent.parent)
    if path.parent.name == "checkpoints" and run.exists() and not run.read().custom_optimizer:
        path = run.path
        step = model.history["step"]
        start = [f"--branch-from={path}", f"--step={step}"]
        start.append(f"--set=train.steps={step + _MENDING_STEPS}")
        settings = flatten(model.history["config"])
        limits = "train.target_perplexity", "train.patience"  # which would end the branch early
        start += [f"--set={key}=null" for key in limits if settings.get(key)]
    else:
        start = ["adapt", f"--init-from={path}", f"--set=train.steps={_MENDING_STEPS}"]
    rest = "--set=train.state_resets=0.05", f"--data={_find_corpus(model)}", f"--out={path}-resets"
    return shlex.join(["bilm", "train", *start, *rest])


def _find_corpus(model: StoredModel) -> str:
    """A model knows its corpus's name and fingerprint, but not where it lies."""
    if corpus := model.history.get("corpus"):
        for folder in (locate("."), *locate(model.name).parents[:4]):
            path = folder / corpus["name"]
            if (
                is_corpus(path)
                and read_corpus_manifest(path)["fingerprint"] == corpus["fingerprint"]
            ):
                return str(path)
    return "CORPUS"
