# `elmo-fast` for one node of 8 GPUs, with the 384 rows a chip at which one H100 was measured. Its
# rates follow the scaling rule of docs/recipes.md, and its length allows 1.5 times the tokens for
# the larger batch. Both are extrapolated from small runs: it has not been trained.
base: elmo-fast
softmax: {block_rows: 384}
optimizer: {learning_rate: 0.002, table_learning_rate: 0.04}
train: {epochs: 5, global_batch: 3072}
eval: {every_steps: 10000}
checkpoint: {every_steps: 10000}
