# The published medium size, 28.0M parameters, with the paper's recipe. Not run in full.
base: elmo
model:
  encoder: {highways: 1}
  lstm: {cells: 2048, dim: 256}
