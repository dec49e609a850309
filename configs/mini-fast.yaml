# `mini` with the fast recipe. Its rates suit 1,000 steps. docs/results.md has its results.
base: mini
softmax: {initial_bias: unigram, initial_scale: 0.1}
optimizer:
  name: muon
  orthogonalize: blocks
  learning_rate: 0.01
  character_boost: 2
  weight_decay: 0.1
  betas: [0.8, 0.998]
  table_learning_rate: 0.1
  table_memory: 0.92
  initial_accumulator: 1.0e-6
  clip_norm: 2.5
  warmup_steps: 10
  decay_hold: 0.4
  decay_to: 0.01
train: {dropout: 0.0, state_resets: 0.02}
