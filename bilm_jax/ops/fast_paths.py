"""Which form of each part of the model runs.

`model/` has every part in its plain form, and asks here for the one to use. A fast form has the
signature of the plain one, and gives its values and gradients up to rounding.
"""

from collections.abc import Callable
from importlib import import_module
from typing import TypeVar, cast

from bilm_jax.ops.compute import Compute
from bilm_jax.ops.convolution import pool_all_filters_at_once
from bilm_jax.ops.highway import rounded_highway
from bilm_jax.ops.negatives import losses_from_rounded_logits

Form = TypeVar("Form", bound=Callable)


def convolutions(compute: Compute, plain: Form) -> Form:
    return plain if compute.plain_convolutions else cast(Form, pool_all_filters_at_once)


def highway(compute: Compute, plain: Form) -> Form:
    return cast(Form, rounded_highway) if compute.accelerator else plain


def lstm(compute: Compute, plain: Form) -> Form:
    if compute.lstm == "plain":
        return plain
    return import_module(f"bilm_jax.ops.lstm.{compute.lstm}").run


def losses_against_negatives(compute: Compute, plain: Form) -> Form:
    return cast(Form, losses_from_rounded_logits) if compute.accelerator else plain
