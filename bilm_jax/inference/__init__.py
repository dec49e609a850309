"""The loaded model: perplexity, scores, embeddings and verified exports."""
