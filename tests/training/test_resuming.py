"""A run's stored settings change only when the user changes them."""

import json
import shutil

import pytest

from bilm_jax import load_config, train
from bilm_jax.errors import BilmError
from bilm_jax.launch.command import TrainCommand
from bilm_jax.training.settings import TrainArguments, wanted_record
from tests import tiny


@pytest.fixture(scope="module")
def halfway(tmp_path_factory, corpus):
    """A run from a YAML file and overrides, which stands at step 25 of 30."""
    folder = tmp_path_factory.mktemp("halfway")
    config = shutil.copy(tiny.CONFIG, folder / "config.yaml")
    train(config, corpus, folder / "run", overrides=["checkpoint.keep=100", "train.steps=30"])
    shutil.rmtree(folder / "run/checkpoints/30")
    return folder


def test_resuming_without_the_overrides_keeps_them(halfway, corpus, bilm, tmp_path):
    run = shutil.copytree(halfway / "run", tmp_path / "run")
    result = bilm(*tiny.train_arguments(corpus, run, config=halfway / "config.yaml"))
    assert "Finished at step 30" in result.err and "Changed" not in result.err
    assert tiny.steps(run) == [5, 10, 15, 20, 25, 30]


def test_an_edit_of_the_file_counts_once_and_is_logged(halfway, corpus, bilm, tmp_path):
    run, config = shutil.copytree(halfway / "run", tmp_path / "run"), tmp_path / "moved.yaml"
    config.write_text(tiny.CONFIG.read_text().replace("steps: 20", "steps: 26"))
    log = bilm(*tiny.train_arguments(corpus, run, "log.tensorboard=false", config=config)).err
    assert "Changed train.steps from 30 to 26" in log and log.count("Changed") == 2
    assert bilm(*tiny.train_arguments(corpus, run, "train.steps=27", config=config)).code == 0
    assert "at step 27" in bilm(*tiny.train_arguments(corpus, run, config=config)).err
    assert tiny.steps(run) == [5, 10, 15, 20, 25, 26, 27]


def test_a_config_object_or_a_launchers_copy_of_the_file_keeps_them_too(halfway, corpus):
    spelled = TrainCommand(str(halfway / "config.yaml"), "", "").arguments(portable=True)[-1]
    for source in (load_config(tiny.CONFIG), spelled):
        config = wanted_record(TrainArguments(source, corpus, halfway / "run")).config
        assert (config.checkpoint.keep, config.train.steps) == (100, 30)


def test_a_run_of_format_1_follows_its_file_unless_that_would_lose_something(tmp_path, caplog):
    folder, config = tiny.FIXTURES / "format-1", tmp_path / "config.yaml"
    manifest = tiny.stored(run := shutil.copytree(folder / "run", tmp_path / "run"))
    manifest["config"]["checkpoint"]["keep"] = 100  # as if by --set
    (run / "run.json").write_text(json.dumps(manifest))

    def resumed(old, new):
        config.write_text(tiny.CONFIG.read_text().replace(old, new))
        return wanted_record(TrainArguments(config, folder / "corpus", run)).config

    assert resumed("steps: 20", "steps: 90").train.steps == 90
    assert resumed("steps: 20", "steps: 2").train.steps == manifest["config"]["train"]["steps"]
    assert resumed("every_steps: 5", "keep: 1").checkpoint.keep == 100
    assert "keeps its train.steps" in caplog.text and "checkpoint.keep" in caplog.text


def test_a_start_that_failed_leaves_its_folder_free(corpus, bilm, tmp_path):
    def fail(record):
        raise BilmError("no room")

    run, other = tmp_path / "run", tiny.make_corpus(tmp_path, max_size=90)
    with pytest.raises(BilmError, match="no room"):
        train(tiny.CONFIG, other, run, overrides={"checkpoint.keep": 9}, callbacks=[fail])
    result = bilm(*tiny.train_arguments(corpus, run, "train.steps=2"))
    assert result.code == 0 and "starts anew" in result.err
    assert tiny.stored(run)["config"]["checkpoint"]["keep"] == 3
    assert (run / "vocab.txt").read_bytes() == (corpus / "vocab.txt").read_bytes()


def test_the_users_own_logs_and_scripts_may_lie_in_the_folder(corpus, bilm, tmp_path):
    names = ["train.log", "slurm-7.out", "log.txt", "config.yaml", "go.sh"]
    for name in names:
        (tmp_path / name).write_text("mine")
    assert bilm(*tiny.train_arguments(corpus, tmp_path, "train.steps=1")).code == 0
    assert [(tmp_path / name).read_text() for name in names] == ["mine"] * 5
