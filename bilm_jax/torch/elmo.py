"""`Elmo`, `ScalarMix` and `batch_to_ids`, as in `bilm_jax`, on tensors."""

from collections.abc import Iterable, Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from bilm_jax.errors import BilmError, require_choice
from bilm_jax.formats.opening import open_export
from bilm_jax.formats.stored_model import StoredModel
from bilm_jax.io.paths import PathLike
from bilm_jax.text import sentence_lists
from bilm_jax.text.characters import BOS, EOS, PADDING, marker_ids
from bilm_jax.text.passage import warm_passage
from bilm_jax.torch.bilm import BiLM


def batch_to_ids(sentences: Iterable[Sequence[str]], max_characters: int = 50) -> Tensor:
    """Token lists to (batch, words, chars) ids, as AllenNLP's function of this name."""
    return torch.from_numpy(sentence_lists.batch_to_ids(sentences, max_characters))


def encode_with_markers(bilm: BiLM, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the encoder's vectors and the mask of `<S>`, the words and `</S>`, with all padding
    after them."""
    width = bilm.config.encoder.max_characters
    if ids.ndim != 3 or ids.shape[2] != width:
        raise BilmError(f"ids has shape {ids.shape}; use batch_to_ids(sentences, {width}).")
    real = ids[..., 0] > 0
    time = torch.arange(ids.shape[1] + 2, device=ids.device)
    last = real.sum(dim=1, keepdim=True) + 1
    markers = torch.tensor(marker_ids(width), dtype=torch.long, device=ids.device)
    characters = ids.new_full((len(ids), len(time), width), PADDING, dtype=torch.long)
    characters[:, 0], characters[time == last] = markers
    characters[(time > 0) & (time < last)] = ids[real].long() - 1
    return bilm.encode(characters), time <= last


def without_markers(layers: Tensor, mask: Tensor) -> Tensor:
    """Moves the words that follow `<S>` in (batch, layers, words + 2, dim) to the mask's places."""
    places = mask.cumsum(dim=1)[:, None, :, None]
    return layers.take_along_dim(places, dim=2) * mask[:, None, :, None]


class ScalarMix(nn.Module):
    """`gamma * sum(softmax(scalars) * layers)`, from (batch, layers, words, dim)."""

    def __init__(self, layers: int, *, layer_norm: bool = False, l2: float = 0.0) -> None:
        super().__init__()
        self.scalars = nn.Parameter(torch.zeros(layers))
        self.gamma = nn.Parameter(torch.ones(()))
        self.layer_norm = layer_norm
        self.l2 = l2

    def forward(self, layers: Tensor, mask: Tensor | None = None) -> Tensor:
        if self.layer_norm:
            layers = nn.functional.layer_norm(layers, layers.shape[-1:], eps=1e-12)
        mixed = self.gamma * (layers * self.weights()[:, None, None]).sum(dim=-3)
        return mixed if mask is None else mixed * mask[..., None]

    def weights(self) -> Tensor:
        return self.scalars.softmax(dim=0)

    def penalty(self) -> Tensor:
        return self.l2 * self.scalars.square().sum()


class Elmo(nn.Module):
    """A biLM and one or more learned mixes of its layers, from an export or anyone's HDF5.

    >>> elmo = Elmo("runs/demo/export", mixes=2, dropout=0.5)
    >>> (at_input, at_output), mask = elmo(batch_to_ids([["the", "bank"], ["yes"]]))

    The start state is computed once, from the weights as loaded. `eval()` turns dropout off.
    """

    markers: Tensor
    start_cell: Tensor
    start_hidden: Tensor

    def __init__(
        self,
        model: PathLike | StoredModel,
        *,
        mixes: int = 1,
        trainable: bool = False,
        dropout: float = 0.0,
        layer_norm: bool = False,
        l2: float = 0.0,
        state: Literal["warm", "zero"] = "warm",
        options: PathLike | None = None,
    ) -> None:
        super().__init__()
        require_choice("state", state, ("warm", "zero"))
        source = model if isinstance(model, StoredModel) else open_export(model, options)
        lstm = source.config.lstm
        width = source.config.encoder.max_characters
        self.bilm = BiLM(source.config, source.weights, trainable)
        self.dim = 2 * lstm.dim
        self.mixes = nn.ModuleList(
            ScalarMix(lstm.layers + 1, layer_norm=layer_norm, l2=l2) for _ in range(mixes)
        )
        self.dropout = nn.Dropout(dropout)
        self.register_buffer("markers", torch.tensor(marker_ids(width)).long(), persistent=False)
        self.register_buffer("start_cell", torch.zeros(lstm.layers, 2, 1, lstm.cells))
        self.register_buffer("start_hidden", torch.zeros(lstm.layers, 2, 1, lstm.dim))
        if state == "warm":
            for name, reached in source.start.items():
                layer, part = name.removeprefix("lstm").split(".")
                self.get_buffer(f"start_{part}")[int(layer)] = torch.tensor(reached)
            self._read_passage(warm_passage(source.tokenizer))

    def forward(self, ids: Tensor) -> tuple[list[Tensor], Tensor]:
        """From `batch_to_ids` to each mix's vectors, zero at padding, and the words' mask."""
        layers, mask = self.layers(ids)
        return [self.dropout(mix(layers, mask)) for mix in self.mixes], mask

    def layers(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The (batch, layers, words, dim) vectors before mixing, and the mask."""
        layers, _ = self._with_markers(ids)
        return without_markers(layers, mask := ids[..., 0] > 0), mask

    def penalty(self) -> Tensor:
        """The mixes' L2 term, to add to the task's loss."""
        return torch.stack(
            [mix.penalty() for mix in self.mixes if isinstance(mix, ScalarMix)]
        ).sum()

    def _with_markers(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The layers and the mask of `<S>`, the words and `</S>`, with all padding after them."""
        words, mask = encode_with_markers(self.bilm, ids)
        words = words.transpose(0, 1)
        time = torch.arange(len(words), device=ids.device)
        last = mask.sum(dim=1, keepdim=True) - 1

        # Each sentence is reversed within its own length, which is its own inverse.
        mirror = torch.where(mask, last - time, time).T[..., None].expand_as(words)
        outputs, _ = self._run(torch.stack([words, words.gather(0, mirror)]))
        halves = [(y[0], y[1].gather(0, mirror)) for y in outputs]
        layers = torch.stack([torch.cat(pair, -1) for pair in [(words, words), *halves]])
        return layers.permute(2, 0, 1, 3) * mask[:, None, :, None], mask

    def _run(self, x: Tensor) -> tuple[list[Tensor], list[tuple[Tensor, Tensor]]]:
        return self.bilm(x, list(zip(self.start_cell, self.start_hidden, strict=True)))

    @torch.no_grad()
    def _read_passage(self, sentences: list[list[str]]) -> None:
        forward = [word for sentence in sentences for word in (BOS, *sentence)]
        backward = [word for sentence in sentences for word in (EOS, *sentence[::-1])]
        ids = sentence_lists.padded_ids([forward, backward], self.markers.shape[1]) - 1
        _, state = self._run(self.bilm.encode(torch.from_numpy(ids))[:, :, None])
        self.start_cell, self.start_hidden = map(torch.stack, zip(*state, strict=True))
