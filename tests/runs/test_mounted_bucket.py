"""A flat bucket under gcsfuse, which renames files and empty folders but no other folder."""

import errno
import os
import shutil

import pytest

from bilm_jax.io import folders
from bilm_jax.io.cache import cached_folder
from bilm_jax.runs.opening import open_model
from bilm_jax.runs.run import Run
from tests import reference, tiny
from tests.runs.test_checkpoints import truncate_data


@pytest.fixture(params=[errno.EMFILE])
def mount(request, tmp_path, monkeypatch):
    def refusing(honest):
        def rename(source, target):
            if os.path.isdir(source) and os.listdir(source):
                raise OSError(request.param, os.strerror(request.param), os.fspath(source))
            honest(source, target)

        return rename

    monkeypatch.setattr(os, "rename", refusing(os.rename))
    monkeypatch.setattr(os, "replace", refusing(os.replace))
    return tmp_path


def test_a_corpus_a_run_and_an_export_need_no_renamed_folder(trained, mount, bilm):
    corpus, run = mount / "corpus", mount / "run"
    text = reference.FOLDER / "train.txt", "--heldout", reference.HELDOUT, "--max-vocab", 101
    text += "--min-count", 1
    assert bilm("prepare", *text, "--out", corpus).code == 0
    result = bilm(*tiny.train_arguments(corpus, run, "train.steps=15", "checkpoint.keep=1"))
    assert result.code == 0 and 5 not in tiny.steps(run), result.err

    shutil.copytree(run / "checkpoints/15", run / "checkpoints/17")  # as a killed save leaves it
    (run / "checkpoints/17/commit_success.txt").unlink()
    assert Run(run).steps()[-1] == 15
    assert "Resuming from step 15" in bilm(*tiny.train_arguments(corpus, run, "train.steps=20")).err
    assert 17 not in tiny.steps(run)

    assert bilm("export", run, "--out", mount / "export").code == 0
    tiny.assert_same_bits(open_model(mount / "export").weights, open_model(trained).weights)
    assert sorted(path.name for path in mount.iterdir()) == ["corpus", "export", "run"]


def test_a_damaged_checkpoint_is_set_aside(trained, corpus, mount, bilm):
    run = shutil.copytree(trained, mount / "run")
    truncate_data(run / "checkpoints/20")
    result = bilm(*tiny.train_arguments(corpus, run))
    assert result.code == 0 and "Resuming from step 15" in result.err, result.err
    assert any(run.glob("checkpoints/20.damaged-*/arrays/d/*"))
    tiny.assert_same_bits(tiny.checkpoint(run), tiny.checkpoint(trained))


@pytest.mark.parametrize("mount", [errno.EMFILE, errno.ENOSYS], indirect=True)
def test_a_cached_folder_that_was_half_copied_is_filled_again(mount, monkeypatch):
    def fill(folder):
        (folder / "inner").mkdir()
        for name in ("a", "inner/b"):
            (folder / name).write_text(name)

    def copy_and_die(source, target):
        honest(source, target)
        raise KeyboardInterrupt

    honest = folders.copy_file
    monkeypatch.setenv("BILM_CACHE", str(mount))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(folders, "copy_file", copy_and_die)
        cached_folder("models", "key", fill)
    folder = cached_folder("models", "key", fill)
    assert [(folder / name).read_text() for name in ("a", "inner/b")] == ["a", "inner/b"]
