"""Opening whatever a MODEL argument names. Only a run needs JAX."""

from dataclasses import replace
from typing import Literal, get_args

from bilm_jax.errors import BilmError, require_choice
from bilm_jax.formats.opening import is_url, open_export
from bilm_jax.formats.stored_model import StoredModel
from bilm_jax.io.paths import PathLike, locate
from bilm_jax.runs.run import Run

WordTokenizer = Literal["whitespace", "words"]


def open_model(
    model: PathLike,
    step: int | str | None = None,
    options: PathLike | None = None,
    tokenizer: WordTokenizer | None = None,
) -> StoredModel:
    require_choice("tokenizer", tokenizer, (None, *get_args(WordTokenizer)))
    opened = _as_stored(model, step, options)
    if not tokenizer:
        return opened
    if opened.tokenizer.kind == "sentencepiece":
        raise BilmError(f"{model} reads SentencePiece pieces, so it takes no other tokenizer.")
    return replace(opened, tokenizer=replace(opened.tokenizer, kind=tokenizer))


def _as_stored(model: PathLike, step: int | str | None, options: PathLike | None) -> StoredModel:
    if not is_url(model):
        path = locate(model)
        if path.parent.name == "checkpoints" and step is None and Run(path.parent.parent).exists():
            path, step = path.parent.parent, path.name
        if options is None and Run(path).exists():
            from bilm_jax.runs.run_model import read_run

            return read_run(Run(path), step)
    if step is not None:
        raise BilmError(f"{model} is not a run, so it has no steps to choose from.")
    return open_export(model, options)
