# The fast recipe for a small corpus of running text that is read several times, such as the Penn
# Treebank. docs/results.md has its result.
base: mini-fast
model:
  encoder:
    max_characters: 25
    filters: [[1, 16], [2, 32], [3, 48], [4, 64], [5, 96]]
  lstm: {cells: 288, dim: 224}
optimizer: {learning_rate: 0.009, table_learning_rate: 0.025, weight_decay: 0.1, warmup_steps: 50}
train: {epochs: 9, global_batch: 64, unroll: 24, dropout: 0.35, state_resets: 0.01, shuffle: false}
eval: {every_steps: 2000}
checkpoint: {every_steps: 2000}
