"""The biLM as a careful PyTorch user would write it: distinct words encoded once, `nn.LSTM` with
`proj_size`, sparse softmax updates, and cuDNN on a GPU. `nn.LSTM` does not clip.

It autocasts to bfloat16 on a GPU, and wherever it is given `--autocast` as its last argument.
"""

import sys

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.workers.batches import plain_batches
from bilm_jax.config.loading import load_config
from bilm_jax.corpus.store import open_corpus
from bilm_jax.formats.stored_model import dense_shapes
from bilm_jax.torch.bilm import BiLM

config, corpus = load_config(sys.argv[1]), open_corpus(sys.argv[2])
lstm, rate, words = config.model.lstm, config.train.dropout, len(corpus.vocabulary)
device, random = "cuda" if torch.cuda.is_available() else "cpu", np.random.default_rng(0)
arrays = {
    name: random.normal(0, 0.5 / shape[-2:][0] ** 0.5, shape).astype(np.float32)
    for name, shape in dense_shapes(config.model).items()
    if name.startswith("encoder")
}
encoder = BiLM(config.model, arrays, trainable=True)
layers = nn.ModuleList(
    nn.LSTM(lstm.dim, lstm.cells, proj_size=lstm.dim) for _ in range(2 * lstm.layers)
)
softmax = nn.Embedding(words, lstm.dim + 1, sparse=True)  # the last column is the bias
softmax.weight.data *= lstm.dim**-0.5
dense = list(nn.ModuleList([encoder, layers]).to(device).parameters())
optimizer = torch.optim.Adagrad(
    [*dense, softmax.to(device).weight], lr=0.2, initial_accumulator_value=1.0, eps=0
)
states: list[tuple[Tensor, ...] | None] = [None] * len(layers)


def loss_of(d: int, x: Tensor, targets: Tensor, negatives: Tensor, *expected: Tensor) -> Tensor:
    for depth, i in enumerate(range(d * lstm.layers, (d + 1) * lstm.layers)):
        x = functional.dropout(x, rate)
        y, state = layers[i](x, states[i])
        x, states[i] = y + x if depth else y, tuple(part.detach() for part in state)
    hidden, true, false = functional.dropout(x, rate), softmax(targets), softmax(negatives)
    target = (hidden * true[..., :-1]).sum(-1) + true[..., -1] - expected[0]
    others = functional.linear(hidden, false[:, :-1], false[:, -1] - expected[1]).float()
    others = others.masked_fill(targets[..., None] == negatives, -torch.inf)
    return (torch.logaddexp(target, others.logsumexp(-1)) - target).mean()


for batch in plain_batches(corpus, config):
    ids, *rest = (torch.from_numpy(x).to(device) for x in batch)
    with torch.autocast(
        device, torch.bfloat16, enabled=device == "cuda" or "--autocast" in sys.argv
    ):
        encoded = encoder.encode(ids.long())
        loss = sum(loss_of(d, encoded[d], *(x[d] for x in rest)) for d in (0, 1))
    optimizer.zero_grad()
    (loss * config.train.unroll / 2).backward()
    softmax.weight.grad = rows = softmax.weight.grad.coalesce()
    gradients = [*(p.grad for p in dense), rows.values()]
    torch._foreach_mul_(gradients, (10 / nn.utils.get_total_norm(gradients)).clamp(max=1))
    optimizer.step()
    print("step", loss.item() / 2, flush=True)
