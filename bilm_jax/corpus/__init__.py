"""Preparing a corpus, storing it, and finding the rows of a step. No JAX."""
