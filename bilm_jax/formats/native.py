"""The native export: safetensors and JSON, with a checksum for every file."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

from bilm_jax.config.keys import flatten, override
from bilm_jax.config.schema import Config
from bilm_jax.errors import DamagedError
from bilm_jax.formats.stored_model import (
    Arrays,
    Shape,
    StoredModel,
    check_shapes,
    dense_shapes,
    softmax_shapes,
    start_shapes,
)
from bilm_jax.io.manifests import read_manifest, write_manifest
from bilm_jax.io.paths import sha256
from bilm_jax.text.tokenizers import MODEL_FILE, Tokenizer
from bilm_jax.text.vocabulary import VOCABULARY_FILE, Vocabulary

MANIFEST = "model.json"
WEIGHTS_FILE, SOFTMAX_FILE = "weights.safetensors", "softmax.safetensors"
START_FILE = "start.safetensors"


def write_native(model: StoredModel, folder: Path) -> None:
    save_arrays(model.weights, folder / WEIGHTS_FILE)
    model.tokenizer.save(folder)
    if model.start:
        save_arrays(model.start, folder / START_FILE)
    if model.read_softmax:
        vocabulary, softmax = model.read_softmax()
        vocabulary.save(folder)
        save_arrays(softmax, folder / SOFTMAX_FILE)
    content = {
        "model": model.config.model_dump(mode="json"),
        "tokenizer": model.tokenizer.entry,
        "history": model.history,
        "sha256": {path.name: sha256(path) for path in sorted(folder.iterdir())},
    }
    write_manifest(folder / MANIFEST, "export", content)


def read_native(folder: Path) -> StoredModel:
    manifest = read_manifest(folder / MANIFEST, "export")
    config = override(Config(), flatten({"model": manifest["model"]}), str(folder / MANIFEST)).model

    checked = partial(checked_file, folder, manifest=manifest)

    def read(name: str, shapes: dict[str, Shape]) -> Arrays:
        arrays = load_file(checked(name))
        check_shapes(arrays, shapes, f"{folder / MANIFEST} does not match {name}")
        return arrays

    def read_softmax() -> tuple[Vocabulary, Arrays]:
        vocabulary = Vocabulary.load(checked(VOCABULARY_FILE).parent)
        return vocabulary, read(SOFTMAX_FILE, softmax_shapes(config, len(vocabulary)))

    if MODEL_FILE in manifest["sha256"]:
        checked(MODEL_FILE)
    return StoredModel(
        name=str(folder),
        config=config,
        weights=read(WEIGHTS_FILE, dense_shapes(config)),
        tokenizer=Tokenizer.load(folder, manifest["tokenizer"]),
        history=manifest["history"],
        read_softmax=read_softmax if SOFTMAX_FILE in manifest["sha256"] else None,
        start=read(START_FILE, start_shapes(config)) if START_FILE in manifest["sha256"] else {},
    )


def checked_file(folder: Path, name: str, manifest: dict[str, Any]) -> Path:
    if not (folder / name).is_file() or sha256(folder / name) != manifest["sha256"][name]:
        raise DamagedError(
            f"{folder / name} is missing, truncated or damaged: it does not match its "
            "checksum. Copy or export the model again."
        )
    return folder / name


def save_arrays(arrays: Arrays, path: Path) -> None:
    save_file({name: np.asarray(x, order="C") for name, x in arrays.items()}, path)
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask
