"""The train step alone on a GPU, in each of its forms: how they agree, and what they cost."""

import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from benchmarks import kernels
from bilm_jax.config.loading import load_config
from bilm_jax.corpus.mixture import Mixture
from bilm_jax.corpus.store import open_corpus
from bilm_jax.ops.compute import compute_for
from bilm_jax.parallel.mesh import from_local, make_mesh, replicate
from bilm_jax.parallel.table import TableLayout
from bilm_jax.runtime import devices
from bilm_jax.training.policy import Flags
from bilm_jax.training.start.settings import resolve
from bilm_jax.training.step.batches import Batches
from bilm_jax.training.step.state import StateLayout
from bilm_jax.training.step.step import make_step
from bilm_jax.training.step.update import Hyperparameters

TOLERANCES = {"loss": 0.002, "gradient_norm": 0.02, "update": 0.05}
_TIMED, _TRACED = 20, 5

devices.use_compilation_cache()  # the later stages start from it
with devices.xla_flags("bfloat16"):
    jax.jit(jax.numpy.sin)(0.0)  # XLA reads its flags by its first compilation
config, corpus = load_config(sys.argv[1], sys.argv[3:]), open_corpus(sys.argv[2])
device, mesh = jax.devices()[0], make_mesh(jax.devices()[:1])
config = resolve(config, (data := Mixture.of(corpus, config)).data_order.total_steps)
layout = StateLayout(config, TableLayout(mesh, len(corpus.vocabulary)))
source = Batches(data, config, mesh)
flags, default = from_local(mesh, np.array([Flags()], np.int32)), compute_for(device, "bfloat16")
hyper = jax.tree.map(partial(replicate, mesh), Hyperparameters.of(config))
batches = [(source.at(step), source.spellings, hyper, flags) for step in range(_TIMED)]
FORMS = {
    "float32": compute_for(device, "float32"),
    "bfloat16": default,
    "bfloat16, looped": replace(default, lstm="scan"),
}


def compiled(form: str) -> tuple[Any, float]:
    began, step = time.perf_counter(), make_step(source.shape, layout, FORMS[form])
    return step.lower(layout.abstract, *batches[0]).compile(), time.perf_counter() - began


def first_step(step: Any) -> dict[str, Any]:
    state, result = step(layout.fresh(config.seed), *batches[0])
    before = layout.fresh(config.seed)
    update = optax.tree.sub((state.model, state.softmax), (before.model, before.softmax))
    return {"loss": result.losses, "gradient_norm": result.grad_norm, "update": update}


def timed(step: Any) -> dict[str, Any]:
    def take(state: Any, count: int) -> Any:
        for batch in batches[:count]:
            state, _ = step(state, *batch)
        return jax.block_until_ready(state)

    state, began = take(layout.fresh(config.seed), 3), time.perf_counter()
    state, seconds = take(state, _TIMED), (time.perf_counter() - began) / _TIMED
    with tempfile.TemporaryDirectory() as trace:
        with jax.profiler.trace(trace):
            take(state, _TRACED)
        ran = kernels.read_kernels(Path(trace))
    return {
        "step_ms": 1e3 * seconds,
        "tokens_per_s": config.train.tokens_per_step / seconds,
        "busy_ms": kernels.busy_ms(ran) / _TRACED,
        "kernels": kernels.longest(ran, _TRACED)[:40],
    }


@jax.jit
def distance(ours: Any, reference: Any) -> Any:
    return optax.tree.norm(optax.tree.sub(ours, reference)) / optax.tree.norm(reference)


with ThreadPoolExecutor() as pool:
    steps = dict(zip(FORMS, pool.map(compiled, FORMS), strict=True))
reference, errors = first_step(steps["float32"][0]), {}
for form, (step, _) in steps.items():
    errors[form] = {key: float(distance(x, reference[key])) for key, x in first_step(step).items()}
    if not all(errors[form][key] < limit for key, limit in TOLERANCES.items()):
        sys.exit(f"{form} is too far from float32: {errors[form]}")
del reference
for form, (step, seconds) in steps.items():
    row = {"task": f"step alone, {form}", "device": device.device_kind, "compile_s": seconds}
    row["working_gb"] = step.memory_analysis().temp_size_in_bytes / 1e9
    print(json.dumps(row | {f"{k}_error": x for k, x in errors[form].items()} | timed(step)))
