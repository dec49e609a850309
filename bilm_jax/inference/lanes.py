"""The former name of `RowLayout`."""

from bilm_jax.inference.row_layout import RowLayout as Lanes

__all__ = ["Lanes"]
