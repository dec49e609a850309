"""What `launch/node.sh` refuses, and the commands that it calls. `make rehearsal` runs it whole."""

import json
import subprocess
import time

import pytest

from bilm_jax.io.paths import bundled
from bilm_jax.launch import node


def run_script(*arguments, cwd):
    command = [bundled("launch") / "node.sh", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd)


@pytest.mark.parametrize(
    "nvidia_smi, options, message",
    [
        ("echo no devices were found; exit 6", [], "no working NVIDIA driver: no devices"),
        ("yes 580.65.06 | head -n 4", [], "has 4 GPUs, and not 8"),
        ("yes 470.82 | head -n 8", [], "needs 525"),
        ("yes 580.65.06 | head -n 8", ["--disk-gb=9999999"], "the run needs 9999999"),
        ("", ["--gpus", "$(touch x)"], "whole numbers"),
        ("", ["--mirror", "x"], "--mirror is no option"),
        ("", ["--set"], "needs a value"),
        ("", ["other"], "Name one OUT"),
    ],
)
def test_a_node_is_refused_before_anything_is_installed(
    program, tmp_path, nvidia_smi, options, message
):
    program("nvidia-smi", nvidia_smi)
    result = run_script("it's out", *options, cwd=tmp_path)
    assert result.returncode == 2 and message in result.stderr
    assert not list(tmp_path.glob("it's out/*"))


def test_a_folder_with_other_files_is_refused(tmp_path):
    (tmp_path / "reach.json").write_text("mine")
    result = run_script(tmp_path, "--gpus=0", cwd=tmp_path)
    assert result.returncode == 2 and "already holds other files" in result.stderr


def test_storage_and_gpus_that_do_not_work_are_refused(bilm, on_s3, tmp_path):
    def check(out, gpus):
        options = "--run", tmp_path / "run", "--gpus", gpus, "--install-seconds", 7
        return bilm("node", "check", out, "elmo-node", *options)

    check("s3://no-bucket/elmo", 0).refuses("no such bucket")
    check(on_s3, 8).refuses("JAX has only the CPU")
    assert check(on_s3, 0).code == 0 and node.stage_seconds(on_s3)["install"] == 7


def test_a_stage_adds_up_its_minutes_as_they_pass(bilm, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(node, "_NOTE_EVERY_S", 0.01)
    node.add_seconds(tmp_path, "reach", 60)
    with node.timed(tmp_path, "reach"):
        time.sleep(0.2)
        assert node.stage_seconds(tmp_path)["reach"] > 60

    monkeypatch.setattr("bilm_jax.launch.local.stop_with_parent", lambda: None)
    stage = "node", "stage", "--out", tmp_path
    assert bilm(*stage, "look", "status", trained, "--json").json["step"] == 20
    bilm(*stage, "look", "status", tmp_path / "none").refuses("not a run")
    assert bilm(*stage, "--unless", trained, "skipped", "status", trained).out == ""
    assert list(node.stage_seconds(tmp_path)) == ["reach", "look"]


def test_the_page_has_the_perplexities_beside_the_papers_and_the_minutes(bilm, trained, tmp_path):
    figures = {"forward_perplexity": 40.0, "backward_perplexity": 41.0}
    all_shards = {"forward_perplexity": 42.0, "backward_perplexity": 43.0}
    (tmp_path / "evaluation").write_text(json.dumps(figures | {"all_heldout_shards": all_shards}))
    (tmp_path / "reach").write_text('NCCL version 2\n{"message": "Reached <b>."}\n')
    node.add_seconds(tmp_path, "prepare", 90)
    node.add_seconds(tmp_path, "reach", 600)
    files = "--reach", tmp_path / "reach", "--evaluation", tmp_path / "evaluation"

    printed = bilm("node", "report", tmp_path, "--run", trained, *files).out
    assert "test set: perplexity 40.50; the paper reports 39.7" in printed
    assert "prepare 1.5, reach 10.0, in all 11.5" in printed and "cannot be compared" in printed
    page = (tmp_path / "report.html").read_text()
    assert "<b>42.50</b></td><td>39.7" in page and "Reached &lt;b&gt;." in page and "<svg" in page
