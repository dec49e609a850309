# The published small size, 13.6M parameters, with the paper's recipe. Not run in full.
base: elmo
model:
  encoder: {highways: 1}
  lstm: {cells: 1024, dim: 128}
