"""Named arrays in and out: runs, checkpoints and exports."""
