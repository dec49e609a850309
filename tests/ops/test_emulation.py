"""`cluster.emulate` gives CPU devices an accelerator's kernels and rounding."""

import inspect
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bilm_jax
from bilm_jax.ops import compute as computing
from bilm_jax.ops.compute import compute_for
from bilm_jax.runtime.devices import compile_options
from tests import tiny

ask = inspect.unwrap(compute_for)  # it takes stand-ins for devices


@pytest.fixture
def real_device(monkeypatch):
    monkeypatch.setattr(computing, "_capability", inspect.unwrap(computing._capability))
    return lambda platform: SimpleNamespace(platform=platform)


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
@pytest.mark.parametrize("precision", ["auto", "float32"])
def test_it_makes_the_choices_of_the_real_accelerator(platform, precision, real_device):
    emulated = compute_for(jax.devices()[0], precision, emulate=platform)
    assert emulated == replace(ask(real_device(platform), precision), emulated=True)


def test_one_accelerator_cannot_stand_in_for_another(real_device):
    with pytest.raises(bilm_jax.BilmError, match="needs CPU devices"):
        ask(real_device("gpu"), "auto", emulate="tpu")


def test_no_kernel_asks_jax_for_the_platform():
    package = Path(bilm_jax.__file__).parent
    folders = "ops", "optim", "model", "parallel", "training/step"
    files = [file for folder in folders for file in (package / folder).rglob("*.py")]
    asking = [x for x in files if re.search(r"\.platform|default_backend", x.read_text())]
    # The other two choose a size to time, and a number of threads.
    assert sorted(file.name for file in asking) == ["batches.py", "compute.py", "speed.py"]


def test_xla_keeps_every_rounding():
    compute = compute_for(jax.devices()[0], "auto", emulate="gpu")
    options = compile_options(jax.devices(), deterministic=False, emulated=True)
    x = np.random.default_rng(0).standard_normal((16, 16), np.float32)

    def twice(x):
        return compute.matmul(compute.rounded_matmul(x, x), x)

    def rounded(x):
        return x.astype(jnp.bfloat16).astype(np.float32)

    expected = rounded(rounded(x) @ rounded(x)) @ rounded(x)
    np.testing.assert_allclose(jax.jit(twice, compiler_options=options)(x), expected, atol=1e-4)


@pytest.mark.slow
def test_an_emulated_run_differs_from_float32_by_rounding_alone(trained, corpus, bilm, tmp_path):
    settings = "cluster.emulate=gpu", "train.steps=3", "eval.every_steps=0"
    result = bilm(*tiny.train_arguments(corpus, tmp_path, *settings))
    assert result.code == 0 and "bfloat16" in result.err
    exact = tiny.metrics(trained)
    errors = [abs(loss - exact[step]) for step, loss in tiny.metrics(tmp_path).items()]
    assert 1e-5 < max(errors) < 1e-2
