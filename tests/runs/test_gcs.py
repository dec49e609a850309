"""gs://, against an emulator on loopback."""

import itertools
import json
import shutil
import time

import pytest
from etils.epath import gpath

from bilm_jax.io.paths import locate, read_file, replace_file
from bilm_jax.runs.checkpoints import Checkpoints
from bilm_jax.runs.lease import read_status
from bilm_jax.runs.opening import open_model
from bilm_jax.runs.run import Run
from tests import jobs, reference, tiny
from tests.bucket import one_write_at_a_time
from tests.runs import test_checkpoints

pytestmark = pytest.mark.slow

RUN = "gs://bucket/run"


def test_a_corpus_a_run_and_an_export_on_gcs(bucket, trained, bilm, tmp_path, monkeypatch):
    monkeypatch.setenv("BILM_CACHE", str(tmp_path / "cache"))
    corpus, export = "gs://bucket/corpus", "gs://bucket/export"
    text = reference.FOLDER / "train.txt", "--heldout", reference.HELDOUT, "--max-vocab", 101
    text += "--min-count", 1
    assert bilm("prepare", *text, "--out", corpus).code == 0
    assert "Copying gs://" in bilm(*tiny.train_arguments(corpus, RUN, "train.steps=10")).err
    log = bilm(*tiny.train_arguments(corpus, RUN, "train.steps=20", "checkpoint.keep=1")).err
    assert "Resuming from step 10" in log and "Copying" not in log
    status = bilm("status", RUN, "--json").json
    assert (status["state"], status["last_checkpoint"]) == ("finished", 20)
    assert status["loss"] == tiny.metrics(trained)[20]
    assert bilm("export", RUN, "--out", export).code == 0
    assert bilm("export", export, "--out", tmp_path / "local").code == 0
    tiny.assert_same_bits(open_model(tmp_path / "local").weights, open_model(trained).weights)


def test_a_file_may_end_in_any_byte(bucket):
    for content in (b"a\r", b"a\n", b"a\r\n", b""):
        replace_file(locate(f"{RUN}/file"), content)
        assert read_file(f"{RUN}/file") == content


def test_what_another_process_writes_is_seen_at_once(bucket, trained):
    run = Run(RUN)
    bucket.write("run/status.json", b"{}")
    assert [path.name for path in run.path.iterdir()] == ["status.json"] and not run.steps()
    bucket.upload(trained, "run")
    assert run.steps() == [10, 15, 20] and read_status(run)["state"] == "finished"
    assert json.loads(locate(run.status).read_bytes())["state"] == "finished"  # as Orbax reads
    assert Checkpoints(run).bytes_written(20) == Checkpoints(Run(trained)).bytes_written(20) > 0


def test_folders_made_in_the_console_count_as_empty(bucket, trained, corpus, bilm, tmp_path):
    for name in ("corpus", "run", "run/checkpoints", "export"):
        bucket.make_folder(name)
    assert bilm("prepare", reference.HELDOUT, "--out", "gs://bucket/corpus").code == 0
    bucket.make_folder("new")
    assert bilm(*tiny.train_arguments(corpus, "gs://bucket/new", "train.steps=5")).code == 0

    bucket.upload(trained, "run")
    for folder in ("10", "10/arrays", "20", "20/arrays", "20/arrays/d"):
        bucket.make_folder(f"run/checkpoints/{folder}")
    result = bilm(*tiny.train_arguments(corpus, RUN, "train.steps=25", "checkpoint.keep=1"))
    assert result.code == 0 and "Resuming from step 20" in result.err, result.err
    assert bucket.steps("run") == [25] and not bucket.names("run/checkpoints/10")
    assert bilm("export", RUN, "--out", "gs://bucket/export").code == 0
    assert bilm("export", "gs://bucket/export", "--out", tmp_path / "local").code == 0


def test_a_bucket_is_not_reached_through_tensorflow(bucket, corpus, bilm, tmp_path, monkeypatch):
    (tmp_path / "tensorflow.py").write_text("raise AssertionError('epath chose tf.io.gfile')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("EPATH_USE_TF", raising=False)
    monkeypatch.setattr(gpath, "_is_zonal_gcs_bucket", lambda name: False)  # it would ask Google
    gpath._is_tf_installed.cache_clear()
    assert corpus.exists() and locate(corpus).exists() and gpath._is_tf_installed()
    result = bilm(*tiny.train_arguments(corpus, RUN, "train.steps=5"))
    assert result.code == 0 and bucket.steps("run") == [5], result.err


def test_a_google_vm_keeps_its_credentials_after_reading_tfds(bucket, tmp_path, monkeypatch):
    """Every metadata address leads to the stand-in, on loopback."""
    for name in ("NO_GCE_CHECK", "FSSPEC_GCS", "GOOGLE_APPLICATION_CREDENTIALS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))  # so that a developer's own login is not used
    monkeypatch.setenv("TFDS_DATA_DIR", str(tiny.FIXTURES / "tfds"))
    bucket.is_private = True
    script = f"""
import bilm_jax
bilm_jax.prepare("tfds:notes_tfrecord", "{tmp_path}/local", text_field="body")
bilm_jax.prepare("{reference.HELDOUT}", "gs://bucket/corpus")
"""
    process = tiny.spawn([], tmp_path / "log", prefix=("-c", script))
    assert process.wait(120) == 0, (tmp_path / "log").read_text()
    assert "corpus/corpus.json" in bucket.names()


@pytest.mark.parametrize("damage", ["truncate_data", "lose_data"])
def test_a_damaged_checkpoint_is_set_aside(bucket, trained, corpus, bilm, tmp_path, damage):
    run = shutil.copytree(trained, tmp_path / "run")
    getattr(test_checkpoints, damage)(run / "checkpoints/20")
    bucket.upload(run, "run")
    files = len(bucket.names("run/checkpoints/20/"))
    result = bilm(*tiny.train_arguments(corpus, RUN, "train.steps=15"))
    assert result.code == 0 and "Resuming from step 15" in result.err
    assert bucket.steps("run") == [10, 15]
    assert len(bucket.names("run/checkpoints/20.damaged-")) == files


@pytest.mark.parametrize(
    "place", ["20/_CHECKPOINT_METADATA", "20/arrays/_METADATA", "20/arrays/d/", "20/commit_success"]
)
def test_a_refusal_sets_nothing_aside(bucket, trained, corpus, bilm, short_pauses, place):
    bucket.upload(trained, "run")
    before = bucket.names("run/checkpoints")
    bucket.fault = lambda method, url: 403 if place in url else None
    result = bilm(*tiny.train_arguments(corpus, RUN))
    assert result.code == 1 and "Storage failed 5 times" in result.err, result.err
    assert "Traceback" not in result.err and bucket.names("run/checkpoints") == before


@pytest.mark.drill
@pytest.mark.parametrize("status", [403, 429, 503])
def test_a_short_outage_at_any_moment_of_a_read_is_outlasted(bucket, trained, short_pauses, status):
    bucket.upload(trained, "run")
    expected, requests = open_model(trained).weights, itertools.count()
    bucket.fault = lambda method, url: next(requests) and None
    open_model(RUN)
    for first in range(0, next(requests), 1 if status == 403 else 7):  # the clients pause longer
        sent = itertools.count(-first)
        bucket.fault = lambda method, url, sent=sent: status if next(sent) in (0, 1) else None
        tiny.assert_same_bits(open_model(RUN).weights, expected)
    assert bucket.failures[status] > 10


@pytest.mark.drill
def test_a_save_that_keeps_writing_may_outlast_the_timeout(
    bucket, corpus, tmp_path, record_property
):
    slow, times = one_write_at_a_time(1.5, "checkpoints/"), []

    def fault(method, url):
        slow(method, url)
        if method == "POST" and "checkpoints/" in url:
            times.append(time.monotonic())

    bucket.fault = fault
    command = tiny.train_arguments(corpus, RUN, "train.steps=5", "cluster.timeout_s=6")
    job = jobs.launch(2, command, tmp_path / "log", "--max-restarts", 0, cwd=tmp_path)
    assert job.wait(600) == 0, (tmp_path / "log").read_text()
    record_property("seconds of saving", times[-1] - times[0])
    assert bucket.steps("run") == [5] and times[-1] - times[0] > 3 * 6
