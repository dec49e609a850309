"""From records to each task's examples. No JAX."""
