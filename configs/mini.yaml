# The paper's recipe at a size for a laptop and a vocabulary of tens of thousands of words.
# docs/results.md has its results.
base: elmo
model:
  encoder:
    filters: [[1, 16], [2, 32], [3, 48], [4, 64], [5, 96]]
    highways: 1
  lstm: {cells: 512, dim: 128}
softmax: {negatives: 1024}
train: {epochs: 1, global_batch: 64}
log: {every_steps: 50}
eval: {every_steps: 1000}
checkpoint: {every_steps: 1000}
