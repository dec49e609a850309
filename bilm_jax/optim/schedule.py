"""The learning-rate schedule."""

import jax.numpy as jnp
import optax
from jaxtyping import Array

from bilm_jax.config.schema import OptimizerConfig


def rate_factor(config: OptimizerConfig, step: Array) -> Array | float:
    """Both learning rates are multiplied by this: a linear warm-up, times a linear decay."""
    factor: Array | float = 1.0
    if config.warmup_steps:
        factor *= jnp.asarray(optax.linear_schedule(0.0, 1.0, config.warmup_steps)(step + 1))
    if config.decay_to < 1:
        assert config.decay_steps, "a run fixes the decay's length when it is made"
        factor *= jnp.asarray(optax.linear_schedule(1.0, config.decay_to, config.decay_steps)(step))
    return factor
