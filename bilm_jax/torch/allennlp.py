"""AllenNLP's `Elmo`, `ElmoEmbedder` and `batch_to_ids`, with its arguments and its results.

AllenNLP starts its first batch from zeros, and each later one from the batch before. Here every
batch gives what AllenNLP's first would, unless `state="warm"` is passed.
"""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
import torch
from torch import Tensor, nn

from bilm_jax.errors import BilmError, require_choice
from bilm_jax.formats.hdf5_writer import create_hdf5
from bilm_jax.io.paths import PathLike
from bilm_jax.torch import elmo

__all__ = ["Elmo", "ElmoEmbedder", "batch_to_ids"]

Start = Literal["warm", "zero"]
Batch = Sequence[Sequence[str]]


def batch_to_ids(batch: Batch) -> Tensor:
    return elmo.batch_to_ids(batch)


class Elmo(nn.Module):
    """`weight_file` may also be any export, and `options_file` may then be `None`."""

    cached_ids: Tensor | None

    def __init__(
        self,
        options_file: PathLike | None,
        weight_file: PathLike | None,
        num_output_representations: int,
        requires_grad: bool = False,
        do_layer_norm: bool = False,
        dropout: float = 0.5,
        vocab_to_cache: Sequence[str] | None = None,
        keep_sentence_boundaries: bool = False,
        scalar_mix_parameters: Sequence[float] | None = None,
        module: nn.Module | None = None,
        *,
        state: Start = "zero",
    ) -> None:
        super().__init__()
        if (module is None) == (weight_file is None) or (module is not None and options_file):
            raise BilmError("Pass either options_file and weight_file, or module.")
        if weight_file is not None:
            module = _BiLM(weight_file, options=options_file, trainable=requires_grad, state=state)
        self._elmo_lstm = cast(_BiLM, module)  # or anything with its interface
        self._dropout, self._keeps_markers = nn.Dropout(dropout), keep_sentence_boundaries
        self._mixes = [
            _ScalarMix(self._elmo_lstm.num_layers, do_layer_norm, scalar_mix_parameters)
            for _ in range(num_output_representations)
        ]
        for i, mix in enumerate(self._mixes):  # named so, a saved task model's mixes still load
            self.add_module(f"scalar_mix_{i}", mix)
        cached = None if vocab_to_cache is None else batch_to_ids([vocab_to_cache])[0]
        self.register_buffer("cached_ids", cached, persistent=False)

    def get_output_dim(self) -> int:
        return self._elmo_lstm.get_output_dim()

    def forward(self, inputs: Tensor, word_inputs: Tensor | None = None) -> dict[str, Any]:
        """`inputs` is (..., words, chars). Returns `elmo_representations` and `mask`."""
        if self.cached_ids is not None and word_inputs is not None:
            inputs = self.cached_ids[word_inputs] * (word_inputs > 0)[..., None]
        ids, batch = inputs.flatten(end_dim=-3), inputs.shape[:-2]
        read = self._elmo_lstm(ids, None)
        layers, mask = torch.stack(read["activations"], dim=1), read["mask"]
        mixed = [mix(layers, mask) for mix in self._mixes]
        if not self._keeps_markers:
            mask = ids[..., 0] > 0
            mixed = [elmo.without_markers(x[:, None], mask)[:, 0] for x in mixed]
        return {
            "elmo_representations": [self._dropout(x).unflatten(0, batch) for x in mixed],
            "mask": mask.unflatten(0, batch),
        }


class ElmoEmbedder:
    """All layers of each sentence, as `allennlp.commands.elmo` gave them up to version 0.9."""

    def __init__(
        self,
        options_file: PathLike | None = None,
        weight_file: PathLike = "elmo-original",
        cuda_device: int = -1,
        *,
        state: Start = "zero",
    ) -> None:
        self.cuda_device = cuda_device
        self.elmo_bilm = _BiLM(weight_file, options=options_file, trainable=False, state=state)
        self.elmo_bilm.to("cpu" if cuda_device < 0 else f"cuda:{cuda_device}")

    def batch_to_embeddings(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns (batch, layers, words, dim) vectors, and the words' mask."""
        markers = self.elmo_bilm.markers
        return self.elmo_bilm.layers(elmo.batch_to_ids(batch, markers.shape[1]).to(markers.device))

    def embed_sentence(self, sentence: Sequence[str]) -> np.ndarray:
        return self.embed_batch([sentence])[0]

    def embed_batch(self, batch: Batch) -> list[np.ndarray]:
        layers, mask = self.batch_to_embeddings(batch)
        return [x[:, real].cpu().numpy() for x, real in zip(layers, mask, strict=True)]

    def embed_sentences(
        self, sentences: Iterable[Sequence[str]], batch_size: int = 64
    ) -> Iterator[np.ndarray]:
        remaining = iter(sentences)
        while batch := list(itertools.islice(remaining, batch_size)):
            yield from self.embed_batch(batch)

    def embed_file(
        self,
        input_file: Iterable[str],
        output_file_path: PathLike,
        output_format: str = "all",
        batch_size: int = 64,
        forget_sentences: bool = False,
        use_sentence_keys: bool = False,
    ) -> None:
        """Writes a dataset for each line of an open file, named by its number or by its text."""
        require_choice("output_format", output_format, ("all", "top", "average"))
        lines = [line.strip() for line in input_file]
        keys = lines if use_sentence_keys else list(map(str, range(len(lines))))
        if len(set(keys) - {""}) < len(keys):
            raise BilmError("With use_sentence_keys, no line may be blank or stand twice.")
        vectors = self.embed_sentences(map(str.split, lines), batch_size)
        with create_hdf5(Path(output_file_path)) as (file, check):
            for key, x in zip(keys, vectors, strict=True):
                file[key] = {"all": x, "top": x[-1], "average": x.mean(axis=0)}[output_format]
                check()
            if not (forget_sentences or use_sentence_keys):
                file["sentence_to_index"] = [json.dumps(dict(zip(lines, keys, strict=True)))]


class _BiLM(elmo.Elmo):
    """The interface that AllenNLP asks of a `module`."""

    def __init__(self, model: PathLike, **options: Any) -> None:
        super().__init__(model, mixes=0, **options)
        self.num_layers = self.bilm.config.lstm.layers + 1

    def get_output_dim(self) -> int:
        return self.dim

    def forward(self, ids: Tensor, word_inputs: Tensor | None = None) -> Any:
        layers, mask = self._with_markers(ids)
        return {"activations": list(layers.unbind(1)), "mask": mask}


class _ScalarMix(nn.Module):
    """Its layer norm has one mean and one variance for a layer, over all the words of a batch."""

    def __init__(self, layers: int, layer_norm: bool, fixed: Sequence[float] | None) -> None:
        super().__init__()
        if fixed is not None and len(fixed) != layers:
            raise BilmError(f"scalar_mix_parameters has {len(fixed)} numbers, for {layers} layers.")
        scalars = [0.0] * layers if fixed is None else fixed
        self.scalar_parameters = nn.ParameterList(torch.tensor([float(x)]) for x in scalars)
        self.gamma, self.layer_norm = nn.Parameter(torch.ones(1)), layer_norm
        self.requires_grad_(fixed is None)

    def forward(self, layers: Tensor, mask: Tensor) -> Tensor:
        if self.layer_norm:
            words = layers.transpose(1, 2)[mask]
            variance, mean = torch.var_mean(words, dim=(0, 2), correction=0, keepdim=True)
            layers = (layers - mean[..., None]) * (variance[..., None] + 1e-13).rsqrt()
        weights = torch.cat(list(self.scalar_parameters)).softmax(dim=0)
        return self.gamma * (layers * weights[:, None, None]).sum(dim=1)
