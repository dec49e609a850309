"""Stands in for gcloud, with the states, fields and messages of the Cloud TPU API.

The folder `FAKE_CLOUD` is the cloud. A slice is `node.json` there, with a folder for each worker's
disk, in which the real startup script runs. `faults.json` names the calls that are to fail.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

WORKERS = 2
DELETABLE = "ACCEPTED", "WAITING_FOR_RESOURCES", "SUSPENDED", "FAILED"
ERRORS = {
    "login": "There was a problem refreshing your current auth tokens: Reauthentication failed. "
    "cannot prompt during non-interactive execution.\nPlease run:\n\n  $ gcloud auth login",
    "capacity": '{\n  "code": 8,\n  "message": "There is no more capacity in the zone \\"z\\"; you '
    'can try in another zone where Cloud TPU Nodes are offered"\n}',
    "quota": "RESOURCE_EXHAUSTED: Quota limit 'TPUV5sLitepodPerProjectPerZoneForTPUAPI' has been "
    "exceeded. Limit: 0 in zone z.",
    "forbidden": "HTTPError 403: the account does not have storage.objects.create access.",
    "ssh key": "SSH Key is not present in the SSH agent. Please run `ssh-add` to add it.",
}


class Cloud:
    def __init__(self, folder):
        self.folder = Path(folder)

    def read(self, name):
        with contextlib.suppress(FileNotFoundError):
            return json.loads((self.folder / f"{name}.json").read_text())

    def write(self, name, content):
        replace(self.folder / f"{name}.json", json.dumps(content).encode())

    def update(self, name, **fields):
        self.write(name, (self.read(name) or {}) | fields)

    def calls(self, verb):
        """Those of the user's machines, and not of the workers."""
        path = self.folder / "calls"
        calls = map(json.loads, path.read_text().splitlines() if path.exists() else ())
        return [words for words in calls if verb in words]

    def make_node(self, **fields):
        endpoints = [{"ipAddress": f"10.0.0.{i}", "port": 8470} for i in range(WORKERS)]
        node = {"state": "READY", "id": str(time.time_ns()), "networkEndpoints": endpoints}
        self.write("node", node | fields)

    def boot(self, script=None):
        node, groups = self.read("node"), self.read("groups") or []
        for index in range(WORKERS):
            name = f"t1v-n-{node['id']}-w-{index}"
            (home := self.folder / "disks" / name).mkdir(parents=True, exist_ok=True)
            environment = {"FAKE_CLOUD": str(self.folder), "WORKER": name, "HOME": str(home)}
            environment["PATH"] = f"{self.folder / 'image'}:{os.environ['PATH']}"
            command = ["bash", "-c", script or node["metadata"]["startup-script"]]
            # As with ssh and Google's script runner, the call lasts while its output is open.
            worker = subprocess.Popen(
                command, env=environment, start_new_session=True, stdout=subprocess.PIPE
            )
            self.write("groups", groups := [*groups, worker.pid])
            worker.communicate()

    def halt(self, workers=slice(None)):
        for group in (self.read("groups") or [])[workers]:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)

    def grant_request(self):
        self.make_node(**self.read("request")["tpu"]["nodeSpec"][0]["node"])
        self.update("request", state={"state": "ACTIVE"})
        self.boot()

    def fail_request(self, fault):
        failure = {"error": {"code": 8, "message": ERRORS[fault]}}
        self.update("request", state={"state": "FAILED", "failedData": failure})

    def preempt(self):
        self.halt()
        if self.read("request"):
            self.update("request", state={"state": "SUSPENDED", "stateInitiator": "SERVICE"})
            (self.folder / "node.json").unlink()
        else:
            self.update("node", state="PREEMPTED")


def replace(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    (draft := path.with_name(f".{os.getpid()}")).write_bytes(content)
    draft.replace(path)


def storage(cloud, verb, *words):
    urls = [word for word in words if not word.startswith("--")]
    if verb == "cp":
        return copy(cloud, *urls)
    found = [path for url in urls for path in matches(cloud, verb, url)]
    if verb == "ls":
        return print(json.dumps([listed(cloud, path) for path in found]))
    for path in found:
        # gcloud reads an object at the generation that it listed. On a large slice, some worker
        # has always overwritten its heartbeat by then.
        if path.name.startswith("running-"):
            sys.exit(f"ERROR: (gcloud.storage.cat) HTTPError 404: No such object: {path.name}")
        sys.stdout.buffer.write(path.read_bytes())


def local(cloud, url):
    return cloud.folder / url.removeprefix("gs://") if url.startswith("gs://") else Path(url)


def copy(cloud, source, target):
    if not target.startswith("gs://"):
        shutil.copy(*matches(cloud, "cp", source), target)
    elif source == "-":
        replace(local(cloud, target), sys.stdin.buffer.read())
    else:
        replace(local(cloud, target), Path(source).read_bytes())


def matches(cloud, verb, url):
    pattern = local(cloud, url)
    found = sorted(path for path in pattern.parent.glob(pattern.name) if path.name[0] != ".")
    if not found and verb == "ls":
        sys.exit("ERROR: (gcloud.storage.ls) One or more URLs matched no objects.")
    if not found:
        sys.exit(f"ERROR: (gcloud.storage) The following URLs matched no objects or files:\n{url}")
    return found


def listed(cloud, path):
    """An entry of `gcloud storage ls --json`."""
    bucket, name = str(path.relative_to(cloud.folder)).split("/", 1)
    generation = str(path.stat().st_mtime_ns)
    metadata = {"bucket": bucket, "name": name, "generation": generation}
    url = f"gs://{bucket}/{name}#{generation}"
    return {"url": url, "type": "cloud_object", "metadata": metadata}


def tpus(cloud, group, verb, name, *flags):
    options = dict([*flag[2:].split("=", 1), True][:2] for flag in flags)
    kind = "request" if group == "queued-resources" else "node"
    if verb == "create":
        if cloud.read(kind):
            sys.exit(
                f"ERROR: (gcloud.compute.tpus) ALREADY_EXISTS: Resource '{name}' already exists"
            )
        key, path = options["metadata-from-file"].split("=")
        node = {
            "acceleratorType": options["accelerator-type"],
            "labels": dict([options["labels"].split("=")]),
            "metadata": {key: Path(path).read_text()},
        }
        if kind == "request":
            state = {"state": "WAITING_FOR_RESOURCES"}
            return cloud.write("request", {"state": state, "tpu": {"nodeSpec": [{"node": node}]}})
        cloud.make_node(**node)
        return cloud.boot()
    if not (found := cloud.read(kind)):
        sys.exit(f"ERROR: (gcloud.compute.tpus) NOT_FOUND: Resource '{name}' was not found")
    if verb == "describe":
        print(json.dumps(found))
    elif verb == "ssh":
        cloud.boot(options["command"])
    else:
        if kind == "request":
            refuse_deletion(found["state"]["state"], "force" in options)
        for gone in {kind, "node"}:
            (cloud.folder / f"{gone}.json").unlink(missing_ok=True)
        cloud.halt()


def refuse_deletion(state, force):
    if state not in DELETABLE and not (state == "ACTIVE" and force):
        sys.exit(
            f"ERROR: FAILED_PRECONDITION: DeleteQueuedResource is not supported when state is "
            f"{state} (must be one of [{' '.join(DELETABLE)}])"
        )


def main(words):
    cloud, caller = Cloud(os.environ["FAKE_CLOUD"]), "worker" if "WORKER" in os.environ else "user"
    words = [word for word in words if word != "alpha"]
    verb = words[3] if words[0] == "compute" else words[1]
    if caller == "user":
        with open(cloud.folder / "calls", "a") as calls:
            calls.write(json.dumps(words) + "\n")
    faults = cloud.read("faults") or {}
    fault = faults.get(f"{caller} {verb}") or faults.get(caller)
    if isinstance(fault, list):  # one for each call
        fault, *later = fault
        cloud.update("faults", **{f"{caller} {verb}": later})
    if fault == "empty":
        return
    if fault == "hangs until Ctrl-C":
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(600)
    if fault:
        sys.exit(f"ERROR: (gcloud.{'.'.join(words[:2])}) {ERRORS[fault]}")
    if words[0] == "config":
        print("the-default")
    elif words[0] == "storage":
        storage(cloud, *words[1:])
    else:
        tpus(cloud, *words[2:])


if __name__ == "__main__":
    main(sys.argv[1:])
