"""Classifiers and taggers on top of a biLM."""
