"""Task models on top of a biLM."""
