import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from bilm_jax.runtime.devices import use_compilation_cache


@pytest.fixture
def entries(tmp_path, monkeypatch):
    """Has JAX cache every program in our own folder, and returns a function that lists them."""
    names = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"
    before = {name: jax.config.values[name] for name in names}
    monkeypatch.setenv("BILM_CACHE", str(tmp_path))
    jax.config.update("jax_compilation_cache_dir", None)
    use_compilation_cache()
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()
    yield lambda: list(tmp_path.glob("compiled/jit__lambda*"))
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


def compile_and_run():
    assert jax.jit(lambda x: 3 * x + 1)(np.float32(2)) == 7


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:100], lambda x: x[::-1]])
def test_a_damaged_program_is_replaced_once(entries, damage):
    compile_and_run()
    (entry,) = entries()
    damaged = damage(entry.read_bytes())
    entry.write_bytes(damaged)
    compile_and_run()
    assert entries() == [entry] and entry.read_bytes() != damaged
    replaced_at = entry.stat().st_mtime_ns
    compile_and_run()
    assert entry.stat().st_mtime_ns == replaced_at
