"""The TPU launcher and its workers' script, as real processes, against `fake_gcloud.py`."""

import shlex
import shutil
import signal
import sys
import tarfile
from importlib import metadata
from io import BytesIO

import pytest

from bilm_jax.launch.tpu.bundle import make_bundle
from tests import tiny
from tests.launch import fake_gcloud
from tests.launch.commands import NASTY, RUN, TPU, TRAIN, assert_arrived

pytestmark = pytest.mark.processes

# It notes each start, and ends with the next code of its worker's plan, or else waits for SIGTERM.
JOB = """
cd "$FAKE_CLOUD"
trap 'echo saved | tee -a saves; exit 75' TERM
printf '%s\\n' "$BILM_ACCELERATOR" "$NOTE" "$@" >"seen-${WORKER: -1}"
echo "$WORKER" >>starts
read -ra plan <"plan-${WORKER: -1}"
code=${plan[$(grep -c "$WORKER" starts) - 1]}
echo "the job's own words"
until [ -n "$code" ]; do sleep 0.1; [ -e finish ] && code=0; done
exit "$code"
"""
IMPATIENT = """
import sys
from bilm_jax.cli.main import main
from bilm_jax.launch.tpu import watcher
watcher.POLL_S, watcher.BLIND_POLLS, watcher.SILENT_POLLS, watcher.ENDING_POLLS = 0.2, 4, 20, 20
sys.exit(main())
"""


class Cloud(fake_gcloud.Cloud):
    def bilm(self, *arguments, log="log"):
        (self.folder / log).write_text("")
        return tiny.spawn(arguments, self.folder / log, prefix=("-c", IMPATIENT))

    def launch(self, *options, plans=("", "")):
        for index, plan in enumerate(plans):
            (self.folder / f"plan-{index}").write_text(plan)
        return self.bilm(*TPU, *options, *TRAIN)

    def lines(self, name):
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []

    def wait_for_starts(self, count):
        tiny.wait_until(lambda: len(self.lines("starts")) >= count, 60)

    def wait_for_log(self, phrase):
        tiny.wait_until(lambda: phrase in self.log, 60)

    def finish(self):
        (self.folder / "finish").touch()

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def ends(self, launcher, code, *, creations=1, left=False):
        """A slice that is `left` must have been named, with a command that does delete it."""
        assert launcher.wait(90) == code, self.log
        assert "Traceback" not in self.log and len(self.calls("create")) == creations, self.log
        assert bool(self.read("node") or self.read("request")) == left
        assert ("cost money" in self.log) == left, self.log
        if left:
            self.write("faults", {})
            fake_gcloud.main(
                shlex.split(self.log.split("delete it at once: ")[1].split("\n")[0])[1:]
            )
            assert not self.read("node")


@pytest.fixture
def cloud(program, tmp_path, monkeypatch, corpus_in_bucket):
    monkeypatch.setenv("FAKE_CLOUD", str(tmp_path))
    program("gcloud", f'exec {sys.executable} -IS {fake_gcloud.__file__} "$@"')
    job = program("image/job", JOB)
    uv = program("image/uv", f"mkdir -p venv/bin; cp {job} venv/bin/python")
    program("image/hostname", 'echo "$WORKER"')
    broken = '[ -e "$FAKE_CLOUD/offline" ] && echo "No route to PyPI" && exit 1'
    program("image/python3", f"{broken}; mkdir -p tools/bin; cp {uv} tools/bin")
    yield (cloud := Cloud(tmp_path))
    cloud.halt()


def test_workers_restart_a_failed_job_and_the_slice_goes_when_it_is_done(cloud):
    launcher = cloud.launch("--env", f"NOTE={NASTY}", plans=("1 75 0", "1 75 0"))
    cloud.ends(launcher, 0)
    accelerator, note, _, _, *arguments = cloud.lines("seen-1")
    assert (accelerator, note) == ("tpu", NASTY) and "the job's own words" in cloud.log
    assert_arrived(arguments)
    assert "--project=the-default" in cloud.calls("create")[0] and not cloud.calls("ssh")


@pytest.mark.parametrize("plan, code", [("3", 3), ("1 1 1 0", 1)])
def test_one_workers_last_failure_ends_the_job(cloud, plan, code):
    cloud.ends(cloud.launch("--max-restarts", 2, plans=("", plan)), code)


def test_a_preempted_slice_is_replaced_when_there_is_capacity(cloud):
    cloud.write("faults", {"user create": ["capacity", None, "quota"]})
    launcher = cloud.launch("--spot")
    cloud.wait_for_starts(2)
    cloud.preempt()
    cloud.wait_for_starts(4)
    cloud.finish()
    cloud.ends(launcher, 0, creations=4)


@pytest.mark.parametrize("fault, code, creations", [("quota", 2, 1), ("capacity", 1, 3)])
def test_only_a_full_zone_is_worth_asking_again(cloud, fault, code, creations):
    cloud.write("faults", {"user create": fault})
    cloud.ends(cloud.launch("--max-restarts", 2), code, creations=creations)


def test_a_queued_resource_is_awaited_and_requested_again(cloud):
    launcher = cloud.launch("--queued", "--spot")
    cloud.wait_for_log("WAITING_FOR_RESOURCES")
    tiny.wait_until(lambda: len(cloud.calls("describe")) > 25)  # more than a silence may last
    cloud.grant_request()
    cloud.wait_for_starts(2)
    cloud.preempt()
    tiny.wait_until(lambda: cloud.log.count("WAITING_FOR_RESOURCES") == 2)
    cloud.finish()
    cloud.grant_request()
    cloud.ends(launcher, 0, creations=2)


def test_the_job_comes_back_after_maintenance_by_itself(cloud):
    launcher = cloud.launch()
    cloud.wait_for_starts(2)
    cloud.update("node", upcomingMaintenance={"windowStartTime": "2030-01-01T00:00:00Z"})
    cloud.wait_for_log("maintenance due from 2030-01-01")
    cloud.halt()
    cloud.update("node", state="REPAIRING")
    cloud.wait_for_log("REPAIRING")
    shutil.rmtree(cloud.folder / "disks")
    cloud.update("node", state="READY")
    cloud.finish()
    cloud.boot()
    cloud.ends(launcher, 0)


def test_a_slice_with_a_dead_worker_is_replaced(cloud):
    launcher = cloud.launch()
    cloud.wait_for_starts(2)
    cloud.halt(workers=slice(1))
    cloud.wait_for_starts(4)
    cloud.finish()
    cloud.ends(launcher, 0, creations=2)


@pytest.mark.parametrize("cause", ["No route to PyPI", "service account"])
def test_workers_that_can_never_start_cost_one_slice(cloud, cause):
    if cause == "service account":
        cloud.write("faults", {"worker": "forbidden"})
    (cloud.folder / "offline").touch()
    cloud.ends(cloud.launch(), 2)
    assert cause in cloud.log


@pytest.mark.parametrize("number, code", [(signal.SIGINT, 130), (signal.SIGTERM, 75)])
def test_a_signal_saves_and_then_deletes(cloud, number, code):
    launcher = cloud.launch()
    cloud.wait_for_starts(2)
    cloud.wait_for_log("is READY")
    launcher.send_signal(number)
    cloud.ends(launcher, code)
    assert len(cloud.lines("saves")) == 2


@pytest.mark.parametrize("presses", [2, 3])
def test_more_ctrl_c_still_deletes_the_slice_or_names_it(cloud, presses):
    launcher = cloud.launch()
    cloud.wait_for_starts(2)
    cloud.halt()  # so that the launcher is still waiting for the save
    cloud.write("faults", {"user delete": "hangs"} if presses == 3 else {})
    for phrase in ("is READY", "Saving, then stopping", "Deleting slice")[:presses]:
        cloud.wait_for_log(phrase)
        launcher.send_signal(signal.SIGINT)
    cloud.ends(launcher, 130, left=presses == 3)


@pytest.mark.parametrize("faults", [{"user": "login"}, {"user describe": "empty"}])
def test_a_launcher_that_loses_sight_leaves_the_job_and_names_the_slice(cloud, faults):
    launcher = cloud.launch()
    cloud.wait_for_starts(2)
    cloud.write("faults", faults)
    cloud.ends(launcher, 1, left=True)
    assert "Lost sight" in cloud.log and not cloud.lines("saves")


def test_empty_output_at_the_end_does_not_skip_the_delete(cloud):
    cloud.write("faults", {"worker delete": "forbidden"})
    assert cloud.launch("--detach").wait(60) == 0
    cloud.write("faults", {"user describe": [None, "empty", None, "empty"] * 2})
    cloud.ends(cloud.bilm("stop", RUN), 0)


def test_a_detached_job_is_followed_and_stopped_from_elsewhere(cloud):
    assert cloud.launch("--detach", "--spot").wait(60) == 0 and "bilm attach" in cloud.log
    cloud.wait_for_starts(2)
    assert cloud.launch("--name", "second").wait(60) == 2 and "An earlier job" in cloud.log
    glance = cloud.bilm("attach", RUN)
    cloud.wait_for_log("is READY")
    glance.send_signal(signal.SIGINT)
    assert glance.wait(60) == 130 and cloud.read("node") and not cloud.lines("saves")

    attached = cloud.bilm("attach", RUN, log="attached")
    cloud.preempt()
    cloud.wait_for_starts(4)
    cloud.ends(cloud.bilm("stop", RUN), 0, creations=2)
    assert attached.wait(60) == 130 and len(cloud.lines("saves")) == 2


def test_with_no_launcher_the_workers_delete_their_slice(cloud):
    assert cloud.launch("--detach", plans=("0", "0")).wait(60) == 0
    tiny.wait_until(lambda: not cloud.read("node"), 60)
    assert not cloud.calls("delete")
    cloud.ends(cloud.bilm("attach", RUN), 0)


def test_a_slice_that_was_deleted_on_purpose_stays_deleted(cloud):
    launcher = cloud.launch()
    cloud.wait_for_starts(2)
    fake_gcloud.tpus(cloud, "tpu-vm", "delete", "slice")
    cloud.ends(launcher, 1)


def test_an_existing_slice_is_used_only_on_request_and_never_deleted(cloud):
    cloud.make_node(acceleratorType="v5litepod-16")
    assert cloud.launch().wait(60) == 2 and "--existing" in cloud.log
    cloud.write("faults", {"user ssh": ["ssh key"]})
    assert cloud.launch("--existing").wait(60) == 2 and "ssh-add" in cloud.log
    launcher = cloud.launch("--existing")
    cloud.wait_for_starts(2)
    cloud.halt()  # a reboot, after which the slice has no startup script of ours
    cloud.wait_for_starts(4)
    cloud.finish()
    assert launcher.wait(60) == 0 and cloud.read("node")
    assert not cloud.calls("create") and not cloud.calls("delete")
    assert "tpu-vm delete" not in cloud.calls("ssh")[-1][6]


def test_a_job_record_of_version_1_can_be_stopped(cloud):
    (folder := cloud.folder / "bucket/run/launch").mkdir(parents=True)
    shutil.copy(tiny.FIXTURES / "tpu-job-1.json", folder / "tpu.json")
    cloud.make_node(labels={"bilm-launch": "0123456789ab"})
    cloud.ends(cloud.bilm("stop", "gs://bucket/run/"), 0, creations=0)


def test_the_bundle_has_the_code_and_pins_every_dependency():
    with tarfile.open(fileobj=BytesIO(make_bundle("tpu"))) as bundle:
        assert {"bilm_jax/launch/tpu/job.py", "configs/elmo.yaml"} <= set(bundle.getnames())
        lines = bundle.extractfile("requirements.txt").read().decode().split()
    pins = dict(line.split("==") for line in lines)
    for indirect in ("jaxlib", "tensorstore", "gcsfs", "aiohttp"):
        assert pins[indirect] == metadata.version(indirect)
    assert "libtpu" in pins and "pytest" not in pins
