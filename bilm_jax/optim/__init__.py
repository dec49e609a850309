"""Optimisers. Each is a file here with a function `build`, and an `OptimizerName`."""

from importlib import import_module

from bilm_jax.config.schema import OptimizerConfig
from bilm_jax.optim.optimizer import Optimizer


def build_optimizer(config: OptimizerConfig) -> Optimizer:
    return import_module(f"{__name__}.{config.name}").build(config)
