"""ELMo for PyTorch task models. It needs the `torch` extra, and never imports JAX."""

from bilm_jax.torch.elmo import Elmo, ScalarMix, batch_to_ids

__all__ = ["Elmo", "ScalarMix", "batch_to_ids"]
