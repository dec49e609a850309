"""Model files and vector files. Nothing here needs JAX."""
