# `adapt` with Adam, at rates for a model of `mini`'s size. docs/results.md compares the two.
base: mini-adam
inherit_model: true
optimizer: {learning_rate: 0.003, table_learning_rate: 0.05}
train: {global_batch: 32, state_resets: 0.05}
log: {every_steps: 20}
eval: {every_steps: 500, max_targets: 20000}
checkpoint: {every_steps: 500, every_minutes: 10, keep: 2}
