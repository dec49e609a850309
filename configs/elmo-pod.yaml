# `elmo-fast` for 64 to 256 chips, by the scaling rule of docs/recipes.md. It is extrapolated from
# small runs, and has not been trained.
base: elmo-fast
optimizer: {learning_rate: 0.0028, table_learning_rate: 0.055}
train: {epochs: 10, global_batch: 8192}
eval: {every_steps: 5000}
checkpoint: {every_steps: 5000}
