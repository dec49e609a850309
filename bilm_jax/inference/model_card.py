"""An export's README.md, which the Hugging Face Hub shows as its model card."""

import json

from bilm_jax.formats.stored_model import StoredModel, describe_lineage
from bilm_jax.text.characters import PADDING, WORD_END, WORD_START

_HEADER = """---
library_name: bilm-jax
pipeline_tag: feature-extraction
tags: [elmo, bilm]
---

# A biLM exported by bilm-jax

It gives each word a vector that depends on its sentence, as ELMo does (Peters et al., 2018).
"""

_USAGE = """import bilm_jax

model = bilm_jax.load(".")  # this folder, or "hf://OWNER/NAME"
(vectors,) = model.embed([model.tokenize("The river bank is steep .")])
print(vectors.shape)  # (layers, tokens, dim)
"""

_ONNX_USAGE = """import numpy as np
import onnxruntime


def character_ids(word):
    ids = [{start}, *(byte + 1 for byte in word.encode()[:{letters}]), {end}]
    return ids + [{padding}] * ({width} - len(ids))


session = onnxruntime.InferenceSession("model.onnx")
tokens = {tokens}
ids = np.array([[character_ids(token) for token in tokens]], np.int64)
(vectors,), _ = session.run(["embeddings", "mask"], {{"character_ids": ids}})
print(vectors.shape)  # (layers, tokens, dim). In a batch, pad short sentences with zeros.
"""


def model_card(model: StoredModel, onnx: bool, notes: dict[str, str]) -> str:
    """`notes` are entries that depend on the export's format."""
    lstm = model.config.lstm
    entries = notes | {
        "Parameters": f"{sum(x.size for x in model.weights.values()):,}, without the softmax",
        "Vectors": f"{lstm.layers + 1} layers of {2 * lstm.dim}",
        "Tokenizer": model.tokenizer.kind,
        "Softmax and vocabulary": "included" if model.read_softmax else "left out",
    }
    config = model.history.get("config") or {"model": model.config.model_dump(mode="json")}
    settings = ",\n".join(f"  {json.dumps(key)}: {json.dumps(x)}" for key, x in config.items())
    sections = [
        _HEADER,
        _list(entries),
        f"## Usage\n\n```python\n{_onnx_usage(model) if onnx else _USAGE}```\n",
        f"## Training\n\n{_list(_training(model))}",
        f"## Config\n\n```json\n{{\n{settings}\n}}\n```\n",
    ]
    return "\n".join(sections)


def _onnx_usage(model: StoredModel) -> str:
    width = model.config.encoder.max_characters
    return _ONNX_USAGE.format(
        start=WORD_START + 1,
        end=WORD_END + 1,
        padding=PADDING + 1,
        width=width,
        letters=width - 2,
        tokens=json.dumps(model.tokenizer.tokenize("The river bank is steep .")),
    )


def _training(model: StoredModel) -> dict[str, str]:
    history = model.history
    entries = {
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
    return entries


def _list(entries: dict[str, str]) -> str:
    return "".join(f"- **{name}:** {value}\n" for name, value in entries.items())


def _quoted(name: str) -> str:
    return "`" + "".join(c if c.isalnum() or c in "._-" else " " for c in name) + "`"
