"""ELMo's HDF5 weights and `options.json`, as bilm-tf and AllenNLP read them."""

import json
import logging
import re
from pathlib import Path

import h5py
import numpy as np

from bilm_jax.config.bilm_tf import model_from_options, to_options
from bilm_jax.config.loading import read_mapping
from bilm_jax.config.schema import EncoderConfig, LSTMConfig, ModelConfig
from bilm_jax.errors import BilmError, DamagedError
from bilm_jax.formats.bilm_tf_names import cell_name, from_bilm_tf, to_bilm_tf
from bilm_jax.formats.stored_model import Arrays, StoredModel, check_shapes, start_shapes
from bilm_jax.io.manifests import check_stamp, stamp
from bilm_jax.text.tokenizers import Tokenizer

WEIGHTS_FILE, OPTIONS_FILE = "weights.hdf5", "options.json"
_OUR_ATTRIBUTE, _OUR_PIECES, _OUR_START = "bilm_jax", "bilm_jax_tokenizer", "bilm_jax_start/"

log = logging.getLogger(__name__)


def write_hdf5(model: StoredModel, folder: Path) -> None:
    """It also holds the options, tokenizer, history and start state, which others ignore."""
    options = to_options(model.config)
    ours = {"options": options, "tokenizer": model.tokenizer.entry, "history": model.history}
    with h5py.File(folder / WEIGHTS_FILE, "w") as file:
        start = {_OUR_START + name: array for name, array in model.start.items()}
        for name, array in (to_bilm_tf(model.weights) | start).items():
            file.create_dataset(name, data=array, fletcher32=True)
        file.attrs[_OUR_ATTRIBUTE] = json.dumps(stamp("export", ours))
        if model.tokenizer.pieces is not None:
            file[_OUR_PIECES] = np.frombuffer(model.tokenizer.pieces, np.uint8)
    (folder / OPTIONS_FILE).write_text(json.dumps(options, indent=2) + "\n")


def read_hdf5(weights: Path, options: Path | None) -> StoredModel:
    arrays, attribute = _read_file(weights)
    pieces = arrays.pop(_OUR_PIECES, None)
    start = {
        x.removeprefix(_OUR_START): arrays.pop(x) for x in [*arrays] if x.startswith(_OUR_START)
    }
    if "char_embed" not in arrays:
        raise BilmError(f"{weights} holds no ELMo weights: it has no dataset 'char_embed'.")
    ours = check_stamp("export", json.loads(attribute), weights) if attribute else {}
    if options or ours:
        content = read_mapping(options) if options else ours["options"]
        config = model_from_options(content, str(options or weights))
    else:
        config = _infer_config(arrays, weights)
    mismatch = f"{options or 'The inferred architecture'} does not match the weights in {weights}"
    if start:
        check_shapes(start, start_shapes(config), mismatch)
    return StoredModel(
        name=str(weights),
        config=config,
        weights=from_bilm_tf(arrays, config, mismatch),
        tokenizer=Tokenizer(
            **ours.get("tokenizer", {}), pieces=None if pieces is None else pieces.tobytes()
        ),
        history=ours.get("history", {}),
        start=start,
    )


def _read_file(path: Path) -> tuple[Arrays, str | None]:
    arrays = {}

    def visit(name: str, node: h5py.HLObject) -> None:
        if isinstance(node, h5py.Dataset):
            # bilm-tf's dump leaves the layer out of the names of a one-layer model.
            arrays[name.replace("/RNN/LSTMCell/", "/RNN/MultiRNNCell/Cell0/LSTMCell/")] = node[...]

    try:
        with h5py.File(path, "r") as file:
            file.visititems(visit)
            return arrays, file.attrs.get(_OUR_ATTRIBUTE)
    except (OSError, RuntimeError, KeyError) as error:
        raise DamagedError(
            f"{path} is truncated, damaged or not HDF5: {error}. Download or copy it again."
        ) from None


def _infer_config(arrays: Arrays, path: Path) -> ModelConfig:
    def count(pattern: str) -> int:
        return sum(bool(re.fullmatch(pattern, name)) for name in arrays)

    try:
        kernels = [arrays[f"CNN/W_cnn_{i}"] for i in range(count(r"CNN/W_cnn_\d+"))]
        inputs, gates = arrays[cell_name(0, 0, "W_0")].shape
        config = ModelConfig(
            encoder=EncoderConfig(
                character_dim=arrays["char_embed"].shape[1],
                filters=tuple((kernel.shape[1], kernel.shape[3]) for kernel in kernels),
                highways=count(r"CNN_high_\d+/W_carry"),
            ),
            lstm=LSTMConfig(
                layers=count(cell_name(0, r"\d+", "B")), cells=gates // 4, dim=inputs // 2
            ),
        )
    except (KeyError, IndexError, ValueError) as error:
        raise BilmError(f"{path} does not hold a whole ELMo model: {error}") from None
    log.warning(
        f"{path} has no {OPTIONS_FILE} beside it. Its sizes were read from the weights, and the "
        "rest is assumed as in the published models: relu, 50 characters a word, clips at 3 and "
        "skip connections."
    )
    return config
