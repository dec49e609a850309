"""The biLM in PyTorch. `nn.LSTM` cannot clip, so the cell is written out."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from bilm_jax.config.schema import ModelConfig
from bilm_jax.formats.stored_model import Arrays

State = Sequence[tuple[Tensor, Tensor]]


class BiLM(nn.Module):
    def __init__(self, config: ModelConfig, weights: Arrays, trainable: bool) -> None:
        super().__init__()
        self.config = config
        for name, array in weights.items():
            parameter = nn.Parameter(torch.tensor(array), requires_grad=trainable)
            self.register_parameter(name.replace(".", "_"), parameter)

    def encode(self, ids: Tensor) -> Tensor:
        """(..., chars) character ids to (..., dim). Each distinct word is encoded once."""
        config = self.config.encoder
        distinct, index = torch.unique(ids.flatten(end_dim=-2), dim=0, return_inverse=True)
        embedded, pooled = self._weight("encoder.characters")[distinct].transpose(1, 2), []
        for i in range(len(config.filters)):
            kernel, bias = (
                self._weight(f"encoder.filter{i}.{part}") for part in ("kernel", "bias")
            )
            pooled.append(functional.conv1d(embedded, kernel.permute(2, 1, 0), bias).amax(dim=2))
        x = torch.cat(pooled, dim=1)
        x = x.relu() if config.activation == "relu" else x.tanh()
        for i in range(config.highways):
            gate = self._affine(f"encoder.highway{i}.gate", x).sigmoid()
            x = gate * self._affine(f"encoder.highway{i}.transform", x).relu() + (1 - gate) * x
        if config.channels != self.config.lstm.dim:
            x = self._affine("encoder.projection", x)
        return x[index].reshape(*ids.shape[:-1], x.shape[-1])

    def forward(self, x: Tensor, state: State) -> tuple[list[Tensor], State]:
        """`x` is (direction, time, batch, dim), each direction in its own reading order."""
        config, outputs, finals = self.config.lstm, [], []
        for i, (cell, hidden) in enumerate(state):
            recurrent, steps = self._weight(f"lstm{i}.recurrent_kernel"), []
            from_input = x.flatten(1, 2) @ self._weight(f"lstm{i}.input_kernel")
            from_input = from_input + self._weight(f"lstm{i}.bias")[:, None]
            for gates in from_input.unflatten(1, x.shape[1:3]).unbind(1):
                entry, candidate, forget, output = (gates + hidden @ recurrent).chunk(4, dim=-1)
                cell = (forget + 1).sigmoid() * cell + entry.sigmoid() * candidate.tanh()
                cell = _clip(cell, config.cell_clip)
                hidden = output.sigmoid() * cell.tanh()
                if config.projects:
                    hidden = hidden @ self._weight(f"lstm{i}.projection")
                    hidden = _clip(hidden, config.projection_clip)
                steps.append(hidden)
            y = torch.stack(steps, dim=1)
            x = y + x if config.residual and i else y
            outputs.append(x)
            finals.append((cell, hidden))
        return outputs, finals

    def _weight(self, name: str) -> Tensor:
        return getattr(self, name.replace(".", "_"))

    def _affine(self, name: str, x: Tensor) -> Tensor:
        return x @ self._weight(f"{name}.kernel") + self._weight(f"{name}.bias")


def _clip(x: Tensor, limit: float | None) -> Tensor:
    return x if limit is None else x.clamp(-limit, limit)
