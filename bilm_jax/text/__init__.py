"""Reading files, tokenizers, vocabularies and character ids. No JAX."""
