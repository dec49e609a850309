"""Exports, each read back and compared with its source before it counts as written."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np

from bilm_jax.errors import BilmError
from bilm_jax.inference.model import Engine, Model, Start
from bilm_jax.locations import PathLike, new_folder
from bilm_jax.storage import hdf5, native
from bilm_jax.storage.stored_model import Arrays, StoredModel
from bilm_jax.text.sentence_lists import batch_to_ids

Format = Literal["native", "hdf5", "onnx"]


_LAST_FILES = {"native": native.MANIFEST, "hdf5": hdf5.OPTIONS_FILE, "onnx": "model.onnx"}
_ONNX_TOLERANCE = 1e-4


def export(
    model: StoredModel, out: PathLike, kind: Format, softmax: bool = True, state: Start = "warm"
) -> None:
    """`softmax` applies to the native format, and `state` to ONNX."""
    keep = softmax and kind == "native" and model.read_softmax
    model = replace(model, read_softmax=cache(keep) if keep else None)
    with new_folder(out, _LAST_FILES[kind]) as folder:
        if kind == "native":
            native.write_native(model, folder)
            _compare(model, native.read_native(folder))
        elif kind == "hdf5":
            hdf5.write_hdf5(model, folder)
            _compare(model, hdf5.read_hdf5(folder / hdf5.WEIGHTS_FILE, folder / hdf5.OPTIONS_FILE))
        else:
            _export_onnx(model, folder, state)
        label = f"onnx, from the {state} state" if kind == "onnx" else kind
        (folder / "README.md").write_text(model_card(model, label), "utf-8")


def model_card(model: StoredModel, kind: str) -> str:
    lstm, history = model.config.lstm, model.history
    facts = {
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
        name = "".join(c if c.isalnum() or c in "._-" else " " for c in corpus["name"])
        sizes = "{words:,} words, with a vocabulary of {vocabulary:,}".format(**corpus["report"])
        facts["Corpus"] = f"`{name}`: {sizes}"
    if perplexity := history.get("heldout_perplexity"):
        facts["Held-out perplexity"] = (
            f"{perplexity:.1f} (full softmax, carried state), comparable only with figures for "
            "the same text and vocabulary"
        )
    config = history.get("config") or {"model": model.config.model_dump(mode="json")}
    sections = ",\n".join(f"  {json.dumps(key)}: {json.dumps(x)}" for key, x in config.items())
    return (
        "# A biLM exported by bilm-jax\n\n"
        + "".join(f"- **{name}:** {value}\n" for name, value in facts.items())
        + f"\n## Config\n\n```json\n{{\n{sections}\n}}\n```\n"
    )


def _export_onnx(model: StoredModel, folder: Path, state: Start) -> None:
    try:
        import onnxruntime

        from bilm_jax.storage.onnx import MODEL_FILE, write_onnx
    except ImportError as error:
        raise BilmError(f"Exporting to ONNX needs the `onnx` extra: {error}") from None
    engine = Engine(model)
    write_onnx(model.config, model.weights, engine.network.start_state(state), folder)
    model.tokenizer.save(folder)
    sentences = [["A", "naïve", "test", "of", "this", "export", "."], ["Yes"]]
    ids = batch_to_ids(sentences, model.config.encoder.max_characters)
    session = onnxruntime.InferenceSession(folder / MODEL_FILE, providers=["CPUExecutionProvider"])
    (theirs,) = session.run(["embeddings"], {"character_ids": ids})
    for padded, ours in zip(theirs, Model(engine).embed(sentences, state), strict=True):
        if not np.allclose(padded[:, : ours.shape[1]], ours, _ONNX_TOLERANCE, _ONNX_TOLERANCE):
            raise RuntimeError(f"The export of {model.name} gave other vectors, and was not kept.")


def _compare(source: StoredModel, copy: StoredModel) -> None:
    same = (source.config, source.tokenizer) == (copy.config, copy.tokenizer)
    same &= _same_bits(source.weights, copy.weights)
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
