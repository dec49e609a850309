# `elmo-fast` for 64 to 256 chips. IT HAS NOT BEEN TRAINED.
# Its rate is extrapolated by the rule of docs/recipes.md, which was measured up to 128 rows. By the
# published critical batch, it needs 2.5 times the tokens.
base: elmo-fast
optimizer: {learning_rate: 0.0056, weight_decay: 0.045}
train: {epochs: 8.3, global_batch: 8192}
eval: {every_steps: 5000}
checkpoint: {every_steps: 5000}
