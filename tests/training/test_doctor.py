import shutil

import pytest

from tests import jobs, tiny


def doctor_arguments(*arguments):
    return ["doctor", *tiny.train_arguments(*arguments)[1:]]


def test_it_measures_a_checkpoint_of_the_real_size_and_leaves_the_run_alone(
    bilm, trained, corpus, tmp_path
):
    run = shutil.copytree(trained, tmp_path / "run")
    found = bilm(*doctor_arguments(corpus, run), "--json").json
    assert [(host["devices"], host["device_kind"]) for host in found["hosts"]] == [(4, "cpu")]
    assert found["checkpoint_bytes"] == sum(x.nbytes for x in tiny.checkpoint(trained).values())
    assert found["save_s"] >= found["save_pause_s"] > 0 and found["all_reduce_s"] > 0
    assert found["assumed_all_reduce_s"] is None and not found["warnings"]  # these are CPUs
    files = [{x.relative_to(r) for x in r.rglob("*") if x.is_file()} for r in (run, trained)]
    assert files[0] == files[1]


@pytest.mark.processes
def test_it_names_hosts_that_do_not_share_the_folder(corpus, tmp_path):
    commands = [doctor_arguments(corpus, tmp_path / x, "cluster.timeout_s=5") for x in "ab"]
    for index, process in enumerate(jobs.start_by_hand(commands, tmp_path)):
        assert process.wait(120) == 2
        assert "All hosts must share --out" in (tmp_path / f"{index}.log").read_text()


def test_a_job_for_accelerators_does_not_run_on_the_cpu(bilm, corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("BILM_ACCELERATOR", "gpu")
    for arguments in (doctor_arguments, tiny.train_arguments):
        bilm(*arguments(corpus, tmp_path / "run")).refuses("only the CPU", "cuda12")
    assert not (tmp_path / "run").exists()
