"""The compiled train step: its state, its inputs, its objective and its update."""
