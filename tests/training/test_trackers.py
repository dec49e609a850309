"""The real Weights & Biases and MLflow libraries, offline."""

import json
import struct

import pytest

from bilm_jax.launch.local import free_port
from bilm_jax.training.hooks import trackers
from tests import tiny


def train_in_two_jobs(bilm, corpus, run, setting):
    for steps in (5, 10):
        result = bilm(*tiny.train_arguments(corpus, run, setting, f"train.steps={steps}"))
        assert result.code == 0 and "tracked" not in result.err, result.err


def logged_messages(data):
    """An offline run is a LevelDB log: after a 7-byte header, chunks in blocks of 32 KiB."""
    at, message = 7, b""
    while at + 7 <= len(data):
        size, kind = struct.unpack_from("<HB", data, at + 4)
        message, at = message + data[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):  # a whole message, or the last chunk of one
            yield message
            message = b""


@pytest.mark.slow
def test_wandb_gets_every_job_under_one_id(corpus, bilm, tmp_path, monkeypatch):
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    train_in_two_jobs(bilm, corpus, run := tmp_path / "run", "log.wandb=elmo")
    wandb.teardown()
    identities, losses = [], {}
    for path in sorted(run.glob("wandb/offline-run-*/*.wandb")):
        for record in map(Record.FromString, logged_messages(path.read_bytes())):
            if record.HasField("run"):
                identities.append((record.run.project, record.run.run_id))
            row = {x.key or x.nested_key[0]: json.loads(x.value_json) for x in record.history.item}
            losses |= {row["step"]: row["loss"]} if "loss" in row else {}
    assert identities == [("elmo", (run / trackers.ID_FILE).read_text())] * 2
    assert losses == tiny.metrics(run)


@pytest.mark.slow
def test_mlflow_gets_every_job_in_one_run(corpus, bilm, tmp_path, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    train_in_two_jobs(bilm, corpus, run := tmp_path / "run", "log.mlflow=elmo")
    client = mlflow.MlflowClient()
    (tracked,) = client.search_runs([client.get_experiment_by_name("elmo").experiment_id])
    assert (tracked.info.run_name, tracked.info.status) == ("run", "FINISHED")
    assert tracked.data.tags["train.steps"] == "10"
    for key in ("loss", "heldout_perplexity"):
        history = client.get_metric_history(tracked.info.run_id, key)
        assert {metric.step: metric.value for metric in history} == tiny.metrics(run, key)


def test_a_server_that_is_down_costs_only_a_warning(corpus, bilm, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    result = bilm(*tiny.train_arguments(corpus, tmp_path, "log.mlflow=elmo", "train.steps=3"))
    assert result.code == 0 and result.err.count("no longer tracked in MLflow") == 1


def test_a_missing_library_is_named_before_anything_is_written(corpus, bilm, tmp_path, monkeypatch):
    monkeypatch.setattr(trackers, "find_spec", lambda name: None)
    bilm(*tiny.train_arguments(corpus, tmp_path / "run", "log.wandb=elmo")).refuses("`wandb` extra")
    assert not (tmp_path / "run").exists()
