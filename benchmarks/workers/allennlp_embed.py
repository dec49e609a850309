"""Drives the real AllenNLP's ELMo, installed with `--no-deps` (see the Makefile)."""

import importlib
import sys
import types
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import torch

_UNRELATED = (
    "_jsonnet base58 cached_path cached_path.util dill fairscale huggingface_hub lmdb "
    "more_itertools nltk spacy spacy.cli spacy.cli.download spacy.language spacy.tokens "
    "transformers cached_path.cache_file cached_path.common cached_path.file_lock cached_path.meta"
)


def import_elmo() -> Any:
    """`allennlp.modules.elmo`, without the packages and sibling modules that it does not use."""
    sys.modules.update({name: MagicMock() for name in _UNRELATED.split()})
    spec = find_spec("allennlp")
    assert spec and spec.origin, "AllenNLP is not installed"
    inner = ".modules.token_embedders", ".data.tokenizers", ".data.token_indexers"
    for name in ("", ".modules", ".data", *inner):
        package = sys.modules[f"allennlp{name}"] = types.ModuleType(f"allennlp{name}")
        package.__path__ = [str(Path(spec.origin).parent.joinpath(*name.split(".")))]
    token = importlib.import_module("allennlp.data.tokenizers.token_class").Token
    vars(sys.modules["allennlp.data.tokenizers"]).update(Token=token)
    base = importlib.import_module("allennlp.data.token_indexers.token_indexer").TokenIndexer
    vars(sys.modules["allennlp.data.token_indexers"]).update(TokenIndexer=base)
    table = importlib.import_module("allennlp.modules.token_embedders.embedding").Embedding
    vars(sys.modules["allennlp.modules.token_embedders"]).update(Embedding=table)
    importlib.import_module("allennlp.common.file_utils").cached_path = str
    return importlib.import_module("allennlp.modules.elmo")


def main(model: str, text: str, batch: str) -> None:
    elmo, size = import_elmo(), int(batch)
    module = elmo.Elmo(f"{model}/options.json", f"{model}/weights.hdf5", 1).eval()
    sentences = sorted(map(str.split, Path(text).read_text("utf-8").splitlines()), key=len)
    with torch.inference_mode():
        while True:
            for first in range(0, len(sentences), size):
                module(elmo.batch_to_ids(sentences[first : first + size]))
            print("step", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
