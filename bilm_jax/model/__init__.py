"""The biLM as pure functions of its weights: no files, no processes."""
