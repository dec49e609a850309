# `mini` with Adam, as the control for `mini-fast`. docs/results.md has its results.
base: mini
softmax: {initial_bias: unigram}
optimizer:
  name: adam
  learning_rate: 0.007
  betas: [0.8, 0.998]
  table_learning_rate: 0.1
  table_memory: 0.92
  initial_accumulator: 1.0e-6
  clip_norm: 2.5
  warmup_steps: 10
  decay_to: 0.01
train: {dropout: 0.0, state_resets: 0.02}
