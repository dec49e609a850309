# `elmo` with the fast recipe, for one GPU. IT HAS NOT BEEN TRAINED.
# Measured, on models of up to 2.6M parameters: the recipe, and how its best rates change with width
# and batch size. Extrapolated: those rates at this width. Judged, not measured: a quarter of the
# dense rate for so long a run, the weight decay, dropout and the length. See docs/recipes.md.
base: elmo
softmax: {initial_bias: unigram, initial_scale: 0.1}
optimizer:
  name: muon
  orthogonalize: blocks
  learning_rate: 0.0029
  character_boost: 2
  weight_decay: 0.01
  betas: [0.9, 0.998]
  table_learning_rate: 0.0043
  table_memory: 0.92
  initial_accumulator: 1.0e-6
  clip_norm: 2.5
  warmup_steps: 500
  decay_hold: 0.4
  decay_to: 0.01
train: {epochs: 3.3, dropout: 0.05, state_resets: 0.02}
