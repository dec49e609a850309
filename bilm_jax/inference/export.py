"""Exports, each read back and compared with its source before it counts as written."""

import json
import logging
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import numpy as np

from bilm_jax.errors import BilmError, require_choice
from bilm_jax.formats import hdf5, native
from bilm_jax.formats.stored_model import Arrays, StoredModel, describe_lineage
from bilm_jax.inference.model import Model, Start, load
from bilm_jax.inference.zero_start import ZeroStartCost, zero_start_cost
from bilm_jax.io.folders import new_folder
from bilm_jax.io.paths import PathLike, locate
from bilm_jax.text.sentence_lists import batch_to_ids

Format = Literal["native", "hdf5", "onnx"]


_LAST_FILES = {"native": native.MANIFEST, "hdf5": hdf5.OPTIONS_FILE, "onnx": "model.onnx"}
_ONNX_TOLERANCE = 1e-4
_SAMPLE = [["A", "naïve", "test", "of", "this", "export", "."], ["Yes"]]

log = logging.getLogger(__name__)


class Export(NamedTuple):
    """What `export` wrote."""

    path: str
    """The new folder."""
    source: str
    """The checkpoint or file that the weights came from."""


def export(
    model: PathLike | Model,
    out: PathLike,
    *,
    format: Format = "native",
    step: int | str | None = None,
    softmax: bool = True,
    state: Start = "warm",
) -> Export:
    """Writes a model's frozen weights to the new folder `out`, and reads them back to check.

    `model` and `step` are as for `load`, or `model` is already loaded. `softmax=False` leaves the
    softmax and the vocabulary out of a native export. `state` is built into an ONNX export.

    >>> written = bilm_jax.export("runs/mini", "exports/mini", format="hdf5", step="best")
    """
    require_choice("format", format, get_args(Format))
    require_choice("state", state, get_args(Start))
    if isinstance(model, Model) and step is not None:
        raise BilmError("The model is already loaded, so `step` cannot choose a checkpoint.")
    loaded = model if isinstance(model, Model) else load(model, step)
    _write(loaded, out, format, softmax, state)
    return Export(str(locate(out)), loaded.stored.name)


def _write(loaded: Model, out: PathLike, kind: Format, softmax: bool, state: Start) -> None:
    model = loaded.stored
    loaded.embed(_SAMPLE)  # which refuses a model whose vectors are not finite
    cost = zero_start_cost(loaded) if kind == "hdf5" else None
    keep = softmax and kind == "native" and model.read_softmax
    model = replace(model, read_softmax=cache(model.softmax) if keep else None)
    with new_folder(out, _LAST_FILES[kind]) as folder:
        if kind == "native":
            native.write_native(model, folder)
            _compare(model, native.read_native(folder))
        elif kind == "hdf5":
            hdf5.write_hdf5(model, folder)
            _compare(model, hdf5.read_hdf5(folder / hdf5.WEIGHTS_FILE, folder / hdf5.OPTIONS_FILE))
        else:
            _export_onnx(loaded, folder, state)
        label = f"onnx, from the {state} state" if kind == "onnx" else kind
        (folder / "README.md").write_text(model_card(model, label, cost), "utf-8")
    if cost and cost.is_large:
        log.warning(
            f"bilm-tf and AllenNLP start from a zero state, which suits this model badly: {cost}. "
            "bilm-jax and its ONNX export are not affected. For those other readers, branch the "
            "run for a few hundred steps with --set train.state_resets=0.05, and export that."
        )


def model_card(model: StoredModel, kind: str, zero_start: ZeroStartCost | None = None) -> str:
    lstm, history = model.config.lstm, model.history
    entries = {
        "Format": kind,
        "Parameters": f"{sum(x.size for x in model.weights.values()):,}, without the softmax",
        "Vectors": f"{lstm.layers + 1} layers of {2 * lstm.dim}",
        "Tokenizer": model.tokenizer.kind,
        "Softmax and vocabulary": "included" if model.read_softmax else "left out",
        "Corpus": "not recorded",
        "Steps": f"{history['step']:,}" if "step" in history else "not recorded",
        "Held-out perplexity": "not measured",
    }
    if corpus := history.get("corpus"):
        sizes = "{words:,} words, with a vocabulary of {vocabulary:,}".format(**corpus["report"])
        entries["Corpus"] = f"{_quoted(corpus['name'])}: {sizes}"
    if mix := history.get("mix"):
        entries["Mixed in"] = ", ".join(f"{_quoted(name)} at {x:g}" for name, x in mix.items())
    if lineage := history.get("lineage"):
        quoted = [ancestor | {"name": _quoted(ancestor["name"])} for ancestor in lineage]
        entries["Lineage"] = describe_lineage(quoted)
    if perplexity := history.get("heldout_perplexity"):
        entries["Held-out perplexity"] = (
            f"{perplexity:.1f} (full softmax, carried state), comparable only with figures for "
            "the same text and vocabulary"
        )
    if zero_start:
        entries["From a zero state, as in bilm-tf and AllenNLP"] = str(zero_start)
    config = history.get("config") or {"model": model.config.model_dump(mode="json")}
    sections = ",\n".join(f"  {json.dumps(key)}: {json.dumps(x)}" for key, x in config.items())
    return (
        "# A biLM exported by bilm-jax\n\n"
        + "".join(f"- **{name}:** {value}\n" for name, value in entries.items())
        + f"\n## Config\n\n```json\n{{\n{sections}\n}}\n```\n"
    )


def _quoted(name: str) -> str:
    return "`" + "".join(c if c.isalnum() or c in "._-" else " " for c in name) + "`"


def _export_onnx(loaded: Model, folder: Path, state: Start) -> None:
    try:
        import onnxruntime

        from bilm_jax.formats.onnx import MODEL_FILE, write_onnx
    except ImportError as error:
        raise BilmError(f"Exporting to ONNX needs the `onnx` extra: {error}") from None
    model = loaded.stored
    write_onnx(model.config, model.weights, loaded.reader.start_state(state), folder)
    model.tokenizer.save(folder)
    ids = batch_to_ids(_SAMPLE, model.config.encoder.max_characters)
    session = onnxruntime.InferenceSession(folder / MODEL_FILE, providers=["CPUExecutionProvider"])
    (theirs,) = session.run(["embeddings"], {"character_ids": ids})
    for padded, ours in zip(theirs, loaded.embed(_SAMPLE, state), strict=True):
        if not np.allclose(padded[:, : ours.shape[1]], ours, _ONNX_TOLERANCE, _ONNX_TOLERANCE):
            raise RuntimeError(f"The export of {model.name} gave other vectors, and was not kept.")


def _compare(source: StoredModel, copy: StoredModel) -> None:
    same = (source.config, source.tokenizer) == (copy.config, copy.tokenizer)
    same &= _same_bits(source.weights, copy.weights) and _same_bits(source.start, copy.start)
    if source.read_softmax:
        assert copy.read_softmax
        (words, table), (copied_words, copied_table) = source.read_softmax(), copy.read_softmax()
        same &= words.words == copied_words.words and _same_bits(table, copied_table)
    if not same:
        raise RuntimeError(f"The export of {source.name} read back differently, and was not kept.")


def _same_bits(first: Arrays, second: Arrays) -> bool:
    return first.keys() == second.keys() and all(
        np.array_equal(x.view(np.uint32), second[name].view(np.uint32)) for name, x in first.items()
    )
