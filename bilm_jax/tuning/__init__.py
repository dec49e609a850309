"""Finding a config's two learning rates by short trials."""
