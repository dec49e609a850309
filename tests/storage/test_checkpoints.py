import shutil

import numpy as np
import pytest

from bilm_jax.storage.checksums import checksums
from tests import reference, tiny


def find_a_weight(step):
    """Its bytes, and the data file that holds them."""
    weight = tiny.checkpoint(step.parents[1], step.name)["weights.encoder.characters"][100, 0]
    (path,) = (path for path in step.rglob("d/*") if weight.tobytes() in path.read_bytes())
    return weight.tobytes(), path


def flip_a_weight(step):
    weight, path = find_a_weight(step)
    path.write_bytes(path.read_bytes().replace(weight, bytes([weight[0] ^ 1]) + weight[1:]))


def truncate_data(step):
    _, path = find_a_weight(step)
    path.write_bytes(path.read_bytes()[:100])


def change_metadata(step):
    path = step / "_CHECKPOINT_METADATA"
    path.write_text(path.read_text().replace('"skipped_steps": 0', '"skipped_steps": 1'))


@pytest.mark.parametrize("damage", [flip_a_weight, truncate_data, change_metadata])
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(
    trained, corpus, bilm, tmp_path, damage
):
    run = shutil.copytree(trained, tmp_path / "run")
    damage(run / "checkpoints/20")
    bilm("eval", run, reference.HELDOUT).refuses("checkpoints/20")
    result = bilm(*tiny.train_arguments(corpus, run))
    assert result.code == 0 and "warning" in result.err and "Resuming from step 15" in result.err
    (aside,) = run.glob("checkpoints/20.damaged-*")
    assert any(aside.rglob("d/*"))
    tiny.assert_same_bits(tiny.checkpoint(run), tiny.checkpoint(trained))


def test_with_no_sound_checkpoint_nothing_is_moved(trained, corpus, bilm, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    for step in (run / "checkpoints").iterdir():
        truncate_data(step)
    bilm(*tiny.train_arguments(corpus, run)).refuses("Every checkpoint is damaged")
    assert tiny.steps(run) == [10, 15, 20] and len(tiny.metrics(run)) == 20


def test_the_checksum_sees_any_flipped_bit_and_any_swap():
    array = np.random.default_rng(0).normal(size=(5, 7)).astype(np.float32)
    variants = [array, array[::-1].copy(), np.roll(array, 1, axis=1)]
    for bit in range(32):
        variants.append(array.copy())
        variants[-1].view(np.uint32)[bit % 5, bit % 7] ^= np.uint32(1 << bit)
    assert len({checksums({"x": variant})["x"] for variant in variants}) == len(variants)
