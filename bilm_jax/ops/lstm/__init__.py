"""Fast forms of one LSTM layer over time. The one to read is `plain_lstm` in `model/lstm.py`.

Each form for training is a file here with a function `run`, and is named in the config's
`LSTMImplementation`. `frozen.py` is the form for scoring and embedding.
"""
