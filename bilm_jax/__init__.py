"""Pretrain and use ELMo's bidirectional language model.

Names are imported on first use, so that commands which need no JAX start without it.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bilm_jax.downstream.elmo import Elmo
    from bilm_jax.errors import BilmError
    from bilm_jax.inference.model import Model, load
    from bilm_jax.model.scalar_mix import ScalarMix
    from bilm_jax.text.sentence_lists import batch_to_ids

__version__ = "0.1.0"
__all__ = ["BilmError", "Elmo", "Model", "ScalarMix", "batch_to_ids", "load"]

_HOMES = {
    "BilmError": "bilm_jax.errors",
    "Model": "bilm_jax.inference.model",
    "Elmo": "bilm_jax.downstream.elmo",
    "ScalarMix": "bilm_jax.model.scalar_mix",
    "batch_to_ids": "bilm_jax.text.sentence_lists",
    "load": "bilm_jax.inference.model",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bilm_jax' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
