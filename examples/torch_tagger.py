"""A noun tagger on frozen ELMo, in PyTorch: python examples/torch_tagger.py EXPORT"""

import sys

import torch

from bilm_jax.torch import Elmo, batch_to_ids

SENTENCES = [["we", "bank", "online"], ["the", "bank", "closed", "today"]]
IS_NOUN = torch.tensor([[0, 0, 0, 0], [0, 1, 0, 1]])

torch.manual_seed(0)
elmo = Elmo(sys.argv[1], dropout=0.1, l2=1e-3)  # trainable=True also tunes the biLM
output = torch.nn.Linear(elmo.dim, 2)
optimizer = torch.optim.Adam([*elmo.parameters(), *output.parameters()], lr=0.05)
for i in range(40):
    (vectors,), mask = elmo(batch_to_ids(SENTENCES))
    loss = torch.nn.functional.cross_entropy(output(vectors)[mask], IS_NOUN[mask]) + elmo.penalty()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {i}: loss {loss.item():.3f}")
print("layer weights:", elmo.mixes[0].weights().tolist())
