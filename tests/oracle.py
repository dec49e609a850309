"""The biLM written plainly, with no fast path and no code from the package.

Tests compare the real model with it, and the benchmarks time it as the plain JAX peer.
`w` is the stored arrays, by name.
"""

import jax
import jax.numpy as jnp


def encode(w, config, ids):
    """(..., chars) character ids to (..., dim) vectors."""
    embedded = w["encoder.characters"][ids.reshape(-1, ids.shape[-1])]
    activation = {"relu": jax.nn.relu, "tanh": jnp.tanh}[config.activation]

    def affine(name, x):
        return x @ w[f"encoder.{name}.kernel"] + w[f"encoder.{name}.bias"]

    def pooled(i):
        kernel, layout = w[f"encoder.filter{i}.kernel"], ("NWC", "WIO", "NWC")
        y = jax.lax.conv_general_dilated(embedded, kernel, [1], "VALID", dimension_numbers=layout)
        return activation(y.max(axis=1) + w[f"encoder.filter{i}.bias"])

    x = jnp.concatenate([pooled(i) for i in range(len(config.filters))], axis=-1)
    for i in range(config.highways):
        gate = jax.nn.sigmoid(affine(f"highway{i}.gate", x))
        x = gate * jax.nn.relu(affine(f"highway{i}.transform", x)) + (1 - gate) * x
    if "encoder.projection.kernel" in w:
        x = affine("projection", x)
    return x.reshape(*ids.shape[:-1], -1)


def lstm(w, config, layer, direction, inputs, state):
    own = {k.split(".")[1]: x[direction] for k, x in w.items() if k.startswith(f"lstm{layer}.")}

    def clip(x, limit):
        return x if limit is None else jnp.clip(x, -limit, limit)

    def step(state, x):
        c, h = state
        gates = x @ own["input_kernel"] + h @ own["recurrent_kernel"] + own["bias"]
        i, j, f, o = jnp.split(gates, 4, axis=-1)
        c = clip(jax.nn.sigmoid(f + 1) * c + jax.nn.sigmoid(i) * jnp.tanh(j), config.cell_clip)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        if "projection" in own:
            h = clip(h @ own["projection"], config.projection_clip)
        return (c, h), h

    return jax.lax.scan(step, state, inputs)


def read(w, config, direction, ids, states, masks=None):
    """(time, rows, chars) ids to the top layer's output, and each layer's final state.

    `masks` scale each layer's input, and then the final output.
    """
    x, finals = encode(w, config.encoder, ids), []
    masks = [1.0] * (config.lstm.layers + 1) if masks is None else masks
    for layer in range(config.lstm.layers):
        x = x * masks[layer]
        final, y = lstm(w, config.lstm, layer, direction, x, states[layer])
        x = y + x if config.lstm.residual and layer else y
        finals.append(final)
    return x * masks[-1], finals


def sampled_losses(w, hidden, targets, negatives, log_expected):
    """`log_expected` is that of the targets, then that of the negatives."""
    table, bias = w["softmax.table"], w["softmax.bias"]
    true = (hidden * table[targets]).sum(-1) + bias[targets] - log_expected[0]
    false = hidden @ table[negatives].T + bias[negatives] - log_expected[1]
    false = jnp.where(targets[..., None] == negatives, -jnp.inf, false)
    return jax.nn.logsumexp(jnp.concatenate([true[..., None], false], -1), axis=-1) - true
