"""ELMo as a layer of a Flax NNX task model."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from bilm_jax.cluster.mesh import compute_for
from bilm_jax.downstream.padded import sentence_layers
from bilm_jax.errors import BilmError, require_choice
from bilm_jax.inference.model import Engine, Start
from bilm_jax.locations import PathLike
from bilm_jax.model.bilm import BiLM
from bilm_jax.model.scalar_mix import ScalarMix
from bilm_jax.model.weights import stored
from bilm_jax.storage.models import open_model


class Frozen(nnx.Variable):
    """Not an `nnx.Param`, so no optimiser or weight decay reaches it."""


class Elmo(nnx.Module):
    """A biLM and one or more learned mixes of its layers. It works under `jit` and `grad`.

    >>> elmo = Elmo("runs/demo/export", mixes=2, dropout=0.5, rngs=nnx.Rngs(0))
    >>> (at_input, at_output), mask = elmo(batch_to_ids([["the", "bank"], ["yes"]]))

    The start state is computed once, from the weights as loaded. `eval()` turns dropout off.
    """

    def __init__(
        self,
        model: PathLike,
        *,
        mixes: int = 1,
        trainable: bool = False,
        dropout: float = 0.0,
        layer_norm: bool = False,
        l2: float = 0.0,
        state: Start = "warm",
        rngs: nnx.Rngs | None = None,
    ) -> None:
        require_choice("state", state, ("warm", "zero"))
        if dropout and rngs is None:
            raise BilmError("Dropout needs randomness: pass rngs=nnx.Rngs(seed).")
        source = open_model(model)
        self._config, self._compute = source.config, compute_for(jax.local_devices()[0], "float32")
        kind = nnx.Param if trainable else Frozen
        self.bilm = nnx.Dict({name: kind(jnp.asarray(x)) for name, x in source.weights.items()})
        self.start = Frozen(jax.device_put(Engine(source).network.start_state(state)))
        layers = source.config.lstm.layers + 1
        self.mixes = nnx.List(ScalarMix(layers, layer_norm=layer_norm, l2=l2) for _ in range(mixes))
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.dim = 2 * source.config.lstm.dim

    def __call__(
        self, ids: Int[Array, "batch words chars"]
    ) -> tuple[list[Float[Array, "batch words dim"]], Bool[Array, "batch words"]]:
        """From `batch_to_ids` to each mix's vectors, zero at padding, and the words' mask."""
        layers, mask = self.layers(ids)
        return [self.dropout(mix(layers, mask)) for mix in self.mixes], mask

    def layers(
        self, ids: Int[Array, "batch words chars"]
    ) -> tuple[Float[Array, "batch layers words dim"], Bool[Array, "batch words"]]:
        """The vectors before mixing, as `Model.embed` gives them."""
        width = self._config.encoder.max_characters
        if ids.ndim != 3 or ids.shape[2] != width:
            raise BilmError(f"ids has shape {ids.shape}; use batch_to_ids(sentences, {width}).")
        model = BiLM(stored({name: x[...] for name, x in self.bilm.items()}), self._config)
        return sentence_layers(model, self.start.get_value(), ids, self._compute)

    def penalty(self) -> Float[Array, ""]:
        """The mixes' L2 term, to add to the task's loss."""
        return jnp.sum(jnp.array([mix.penalty() for mix in self.mixes]))
