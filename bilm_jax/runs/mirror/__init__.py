"""A copy of a run in a bucket, so that the run outlives its machine."""
