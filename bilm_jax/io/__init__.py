"""Paths, local or on gs://, and how files get there whole."""
