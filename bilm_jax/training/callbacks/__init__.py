"""What process 0 reports about a run."""
