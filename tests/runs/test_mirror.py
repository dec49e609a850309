"""A run's mirror, and reading from s3://, against a real MinIO server."""

import json
import shutil
import threading
import time

import pytest

import bilm_jax
from bilm_jax.errors import BilmError, UnavailableError
from bilm_jax.io.folders import new_folder
from bilm_jax.io.paths import copy_file, file_sizes, locate, read_file, replace_file
from bilm_jax.runs.lease import read_status
from bilm_jax.runs.mirror import mirror, transfers
from bilm_jax.runs.run import Run
from bilm_jax.training import holding
from tests import reference, s3, tiny

pytestmark = pytest.mark.slow

QUIET = "log.tensorboard=false"


def mirrored(corpus, run, url, *settings):
    return tiny.train_arguments(corpus, run, f"checkpoint.mirror={url}", QUIET, *settings)


def train(corpus, run, url, *settings, **options):
    overrides = [f"checkpoint.mirror={url}", QUIET, *settings]
    return bilm_jax.train(tiny.CONFIG, corpus, run, overrides=overrides, **options)


def checkpoint_files(run):
    return file_sizes(locate(run) / "checkpoints")


def stop_at(step):
    return [lambda live: live.step == step and live.stop()]


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setattr(mirror, "_LOOK_EVERY_S", 0.1)


@pytest.mark.parametrize("store", ["s3", "gs"])
def test_the_same_command_on_a_bare_machine_resumes_to_the_same_bits(
    store, request, corpus, trained, bilm, tmp_path
):
    request.getfixturevalue("bucket")
    url = f"{request.getfixturevalue('on_s3')}/run" if store == "s3" else "gs://bucket/run"
    run = tmp_path / "run"
    assert train(corpus, run, url, hooks=stop_at(13)).state == "stopped"
    assert bilm("status", url, "--json").json["state"] == "stopped"
    shutil.rmtree(run)

    result = bilm(*mirrored(corpus, run, url))
    assert result.code == 0 and "Resuming from step 13" in result.err
    tiny.assert_same_bits(tiny.checkpoint(run), tiny.checkpoint(trained))
    assert tiny.metrics(run) == tiny.metrics(trained)
    assert Run(url).steps() == tiny.steps(run) == [13, 15, 20]
    assert checkpoint_files(url) == checkpoint_files(run)
    assert Run(url).read_metrics() == Run(run).read_metrics()
    assert read_status(Run(url))["state"] == "finished"


@pytest.mark.parametrize("moment", ["save", "upload"])
def test_the_disk_is_lost(moment, on_s3, corpus, trained, bilm, tmp_path):
    """The job dies within the save of step 15, or before the last file of its upload."""
    script = f"""
import os, signal, sys, time
from bilm_jax.cli.main import main
from bilm_jax.runs import checkpoints
from bilm_jax.runs.mirror import transfers
from bilm_jax.runs.run import Run
save, upload = checkpoints.Checkpoints.start_save, transfers.replace_file
def start_save(self, step, *rest):
    while step == 15 and 10 not in Run({on_s3!r}).steps():
        time.sleep(0.1)
    while step == 20:
        time.sleep(1)
    wait = save(self, step, *rest)
    if step == 15 and {moment == "save"}:
        os.kill(os.getpid(), signal.SIGKILL)
    return wait
def replace_file(path, content):
    if str(path).endswith("/15/commit_success.txt"):
        os.kill(os.getpid(), signal.SIGKILL)
    upload(path, content)
checkpoints.Checkpoints.start_save, transfers.replace_file = start_save, replace_file
sys.exit(main())
"""
    run = tmp_path / "run"
    command = mirrored(corpus, run, on_s3)
    # A short lease lets the next machine take over soon. The saves above may outlast it.
    dying = [*command, "--set", "cluster.timeout_s=12"]
    assert tiny.spawn(dying, tmp_path / "log", 4, prefix=("-c", script)).wait(300) == -9
    assert any(name.startswith("15/") for name in checkpoint_files(on_s3)) == (moment == "upload")
    shutil.rmtree(run)

    assert "Resuming from step 10" in bilm(*command).err
    tiny.assert_same_bits(tiny.checkpoint(run), tiny.checkpoint(trained))
    assert tiny.metrics(run) == tiny.metrics(trained)
    assert checkpoint_files(on_s3) == checkpoint_files(run)


def test_training_goes_on_while_the_store_is_down_and_the_job_waits_at_its_end(
    minio, on_s3, corpus, tmp_path, short_pauses, monkeypatch
):
    def fail_early(live):
        if live.step == 2:
            minio.stop()

    def come_back_late():
        tiny.wait_until(lambda: 20 in Run(tmp_path).perplexities())
        time.sleep(1)
        states.append(read_status(Run(tmp_path))["state"])
        minio.start()

    states = []
    repair = threading.Thread(target=come_back_late)
    repair.start()
    result = train(corpus, tmp_path, on_s3, hooks=[fail_early])
    repair.join()
    assert (result.state, states) == ("finished", ["running"])
    assert checkpoint_files(on_s3) == checkpoint_files(tmp_path)

    # A job that has its own disk also starts without the store, but cannot finish without it.
    monkeypatch.setattr(holding, "_PATIENCE_S", 0)
    minio.stop()
    try:
        with pytest.raises(UnavailableError, match="keep this machine"):
            train(corpus, tmp_path, on_s3, "train.steps=22")
        with pytest.raises(UnavailableError):
            train(corpus, tmp_path / "bare", on_s3)
    finally:
        minio.start()
    assert train(corpus, tmp_path, on_s3, "train.steps=22").state == "finished"
    assert Run(on_s3).steps() == [15, 20, 22]


@pytest.fixture
def copied(trained, on_s3, tmp_path):
    """A copy of the trained run, and its mirror."""
    run = shutil.copytree(trained, tmp_path / "run")
    kept = mirror.Mirror(run, on_s3, 60)
    kept.catch_up(0)
    kept.close()
    return run


def test_another_runs_mirror_is_refused(copied, on_s3, trained, corpus, bilm, tmp_path):
    before = file_sizes(locate(on_s3))
    bare = tmp_path / "bare"
    bilm(*mirrored(corpus, bare, on_s3, "seed=1")).refuses("seed is 1", "another mirror")
    assert not bare.exists()
    twin = shutil.copytree(trained, tmp_path / "twin")
    bilm(*mirrored(corpus, twin, on_s3)).refuses("the mirror of another run")
    bilm(*mirrored(corpus, bare, f"{on_s3}/checkpoints")).refuses("no run's mirror")
    bilm("reach", *mirrored(corpus, bare, on_s3)[1:], "--perplexity", 50).refuses("is a run")
    bilm("stop", on_s3).refuses("is a mirror", copied)
    assert file_sizes(locate(on_s3)) == before


def test_a_run_that_starts_from_a_mirrored_one_does_not_take_its_mirror(
    on_s3, corpus, bilm, tmp_path
):
    train(corpus, tmp_path / "parent", on_s3, "train.steps=5")
    assert bilm_jax.load_config(tmp_path / "parent").checkpoint.mirror is None
    branch = "--data", corpus, "--out", tmp_path / "branch", "--set", "train.steps=6"
    assert bilm("train", *branch, "--branch-from", on_s3).code == 0
    assert tiny.stored(tmp_path / "branch")["config"]["checkpoint"]["mirror"] is None
    assert Run(on_s3).steps() == [5]


def test_one_machine_at_a_time_writes_to_a_mirror(copied, on_s3, tmp_path):
    def beat():
        while not ended.wait(0.2):
            status = {"state": "running", "time": time.time(), "lease_s": 30, "host": "first"}
            replace_file(locate(on_s3) / "status.json", json.dumps(status).encode())

    first = mirror.Mirror(copied, on_s3, 600)
    ended = threading.Event()
    heartbeat = threading.Thread(target=beat)
    heartbeat.start()
    tiny.wait_until(lambda: read_status(Run(on_s3))["state"] == "running")
    (second := tmp_path / "second").mkdir()
    with pytest.raises(BilmError, match="Another job, on first"):
        mirror.Mirror(second, on_s3, 60)
    ended.set()
    heartbeat.join()

    copy_file(copied / "status.json", f"{on_s3}/status.json")
    mirror.Mirror(second, on_s3, 60).close()
    shutil.rmtree(copied / "checkpoints/10")
    with pytest.raises(BilmError, match="taken over"):
        first.catch_up(0)
    first.close()
    assert Run(on_s3).steps() == tiny.steps(second) == [10, 15, 20]


def test_an_outdated_disk_catches_up_and_prunes_nothing_newer(copied, on_s3, trained):
    shutil.rmtree(copied / "checkpoints/20")
    (copied / "metrics.jsonl").write_text("")
    mirror.Mirror(copied, on_s3, 60).close()
    assert tiny.steps(copied) == Run(on_s3).steps() == [10, 15, 20]
    assert tiny.metrics(copied) == tiny.metrics(trained)


def test_an_upload_outlives_the_pruning_of_its_checkpoint(trained, on_s3, tmp_path, monkeypatch):
    def prune_first(path, content, honest=transfers.replace_file):
        shutil.rmtree(run / "checkpoints/10", ignore_errors=True)
        honest(path, content)

    run = shutil.copytree(trained, tmp_path / "run")
    monkeypatch.setattr(transfers, "replace_file", prune_first)
    transfers.upload_checkpoint(
        locate(run), locate(on_s3), transfers.Checkpoint("", 10), {}, lambda: None
    )
    assert file_sizes(locate(on_s3) / "checkpoints/10") == file_sizes(trained / "checkpoints/10")


def test_commands_read_a_run_an_export_a_corpus_and_text_on_s3(
    copied, on_s3, corpus, bilm, tmp_path
):
    elsewhere = f"{on_s3}-files"
    copy_file(reference.HELDOUT, f"{elsewhere}/text/heldout.txt")
    with new_folder(f"{elsewhere}/corpus") as draft:
        shutil.copytree(corpus, draft, dirs_exist_ok=True)
    assert bilm("export", on_s3, "--out", f"{elsewhere}/export").code == 0
    expected = bilm("eval", copied, reference.HELDOUT, "--json").json["perplexity"]
    for model, text in ((on_s3, "corpus"), (f"{elsewhere}/export", "text/heldout.txt")):
        assert bilm("eval", model, f"{elsewhere}/{text}", "--json").json["perplexity"] == expected
    assert bilm("report", on_s3, "--out", f"{elsewhere}/report.html").code == 0
    bilm(*tiny.train_arguments(corpus, f"{elsewhere}/run")).refuses("checkpoint.mirror")


def test_a_half_uploaded_folder_is_replaced_and_a_whole_one_is_not(on_s3, monkeypatch):
    def write(*names):
        with new_folder(on_s3, "manifest") as draft:
            for name in names:
                (draft / name).write_text(name)

    def die_at_the_manifest(source, target):
        if target.name == "manifest":
            raise KeyboardInterrupt
        copy_file(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("bilm_jax.io.folders.copy_file", die_at_the_manifest)
        write("old", "manifest")
    write("new", "manifest")
    assert file_sizes(locate(on_s3)).keys() == {"new", "manifest"}
    with pytest.raises(BilmError, match="already exists"):
        write("manifest")


def test_no_credential_reaches_a_file_a_log_or_a_card(on_s3, corpus, bilm, tmp_path):
    run = tmp_path / "run"
    run.mkdir()
    (run / "job.sh").write_text(f"export AWS_SECRET_ACCESS_KEY={s3.SECRET}")
    results = [
        bilm(*mirrored(corpus, run, on_s3, "train.steps=5")),
        bilm("export", run, "--out", tmp_path / "export"),
    ]
    assert [result.code for result in results] == [0, 0]
    (run / "job.sh").unlink()

    in_the_address = f"s3://{s3.KEY}:{s3.SECRET}@bucket/run"
    setup = f"--setup=export AWS_SECRET_ACCESS_KEY={s3.SECRET}"
    for command in (
        mirrored(corpus, tmp_path / "other", in_the_address),
        ["status", in_the_address],
        ["launch", "slurm", "--dry-run", setup, "--", *mirrored(corpus, run, on_s3)],
    ):
        results.append(bilm(*command))
        results[-1].refuses("AWS_SECRET_ACCESS_KEY")

    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    written += [read_file(f"{on_s3}/{name}") for name in file_sizes(locate(on_s3))]
    written += [(result.out + result.err).encode() for result in results]
    assert not any(word.encode() in x for x in written for word in (s3.KEY, s3.SECRET))
    assert on_s3 not in (tmp_path / "export/README.md").read_text()


def test_a_missing_bucket_is_refused_before_training(on_s3, corpus, bilm, tmp_path):
    bilm(*mirrored(corpus, tmp_path, "s3://no-bucket/run")).refuses("no such bucket")
    assert not (tmp_path / "run.json").exists()


def test_a_wrong_key_is_refused_before_training(on_s3, corpus, tmp_path):
    command = mirrored(corpus, tmp_path / "run", on_s3)
    wrong = {"AWS_SECRET_ACCESS_KEY": "a-wrong-secret"}
    assert tiny.spawn(command, tmp_path / "log", environment=wrong).wait(120) == 2
    log = (tmp_path / "log").read_text()
    assert "AWS_SECRET_ACCESS_KEY" in log and "a-wrong-secret" not in log and "Traceback" not in log
