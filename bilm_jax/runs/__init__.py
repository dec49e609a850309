"""A run's folder: its record, checkpoints, lease and status."""
