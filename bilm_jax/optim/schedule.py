"""The learning-rate schedule."""

import jax.numpy as jnp
import optax
from jaxtyping import Array

from bilm_jax.config.schema import OptimizerConfig


def rate_factor(config: OptimizerConfig, step: Array) -> Array | float:
    """Both learning rates are multiplied by this: a linear warm-up, times a decay."""
    factor: Array | float = 1.0
    if config.warmup_steps:
        factor *= jnp.asarray(optax.linear_schedule(0.0, 1.0, config.warmup_steps)(step + 1))
    if config.decay_to < 1:
        assert config.decay_steps, "a run fixes the decay's length when it is made"
        held = int(config.decay_hold * config.decay_steps)
        decay = optax.linear_schedule(1.0, config.decay_to, config.decay_steps - held)
        if config.decay_shape == "cosine":
            decay = optax.cosine_decay_schedule(1.0, config.decay_steps - held, config.decay_to)
        factor *= jnp.asarray(decay(jnp.maximum(step - config.decay_start - held, 0)))
    return factor
