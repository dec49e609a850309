"""Paths, local or in a bucket, and how files get there whole."""
