"""A JobSet with one pod on each GPU or TPU node."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import yaml

from bilm_jax.errors import BilmError, Exit
from bilm_jax.launch.command import TrainCommand, render, submit
from bilm_jax.locations import is_remote

_PORT = 8476


@dataclass(frozen=True)
class KubernetesJob:
    train: TrainCommand
    name: str
    image: str
    hosts: int = 1
    gpus_per_host: int | None = None
    tpu: str | None = None
    """GKE's accelerator and topology, such as `tpu-v5-lite-podslice:8x8`."""
    namespace: str | None = None
    service_account: str | None = None
    volumes: Sequence[str] = ()
    """Each is `CLAIM:PATH`."""
    max_restarts: int = 50

    def describe(self) -> str:
        if not re.fullmatch(r"[a-z]([-a-z0-9]{0,38}[a-z0-9])?", self.name):
            raise BilmError(f"--name {self.name}: use up to 40 small letters, digits and hyphens.")
        jobset = yaml.safe_load(render("jobset.yaml"))
        jobset["metadata"] = _given(name=self.name, namespace=self.namespace)
        jobset["spec"]["failurePolicy"]["maxRestarts"] = self.max_restarts
        job = jobset["spec"]["replicatedJobs"][0]["template"]["spec"]
        job["parallelism"] = job["completions"] = self.hosts
        pod = job["template"]["spec"]
        pod |= _given(serviceAccountName=self.service_account)
        (container,) = pod["containers"]
        container["image"] = self.image
        # Kubernetes expands $(NAME) in arguments, and reads $$ as one dollar sign.
        container["args"] = [x.replace("$", "$$") for x in self.train.arguments(portable=True)]
        container["env"] += [
            {"name": "BILM_COORDINATOR", "value": f"{self.name}-workers-0-0.{self.name}:{_PORT}"},
            {"name": "BILM_PROCESSES", "value": str(self.hosts)},
        ]
        self._add_hardware(pod, container)
        self._add_volumes(pod, container)
        return yaml.safe_dump(jobset, sort_keys=False)

    def launch(self) -> int:
        print(submit(["kubectl", "create", "--filename=-"], self.describe()))
        return Exit.DONE

    def _add_hardware(self, pod: dict[str, Any], container: dict[str, Any]) -> None:
        if self.gpus_per_host:
            container["resources"] = {"limits": {"nvidia.com/gpu": str(self.gpus_per_host)}}
            return
        if not (match := re.fullmatch(r"([\w-]+):(\d+(?:x\d+)+)", self.tpu or "")):
            raise BilmError(f"--tpu {self.tpu}: write it as in tpu-v5-lite-podslice:8x8.")
        chips = math.prod(map(int, match[2].split("x")))
        if chips % self.hosts or chips // self.hosts not in (1, 4, 8):
            raise BilmError(
                f"A {match[2]} slice has {chips} chips, usually 4 to a host: "
                f"pass --hosts {max(1, chips // 4)}."
            )
        pod["nodeSelector"] = {
            "cloud.google.com/gke-tpu-accelerator": match[1],
            "cloud.google.com/gke-tpu-topology": match[2],
        }
        container["resources"] = {"limits": {"google.com/tpu": str(chips // self.hosts)}}

    def _add_volumes(self, pod: dict[str, Any], container: dict[str, Any]) -> None:
        mounts = []
        for index, volume in enumerate(self.volumes):
            claim, _, path = volume.partition(":")
            if not claim or not path.startswith("/"):
                raise BilmError(f"--volume {volume}: write CLAIM:/path.")
            name = f"volume-{index}"
            pod["volumes"].append({"name": name, "persistentVolumeClaim": {"claimName": claim}})
            container["volumeMounts"].append({"name": name, "mountPath": path})
            mounts.append(path)
        out = self.train.out
        if not is_remote(out) and not any(map(PurePosixPath(out).is_relative_to, mounts)):
            raise BilmError(f"--out {out} would vanish with the pod. Use gs://, or a --volume.")


def _given(**values: str | None) -> dict[str, str]:
    return {key: value for key, value in values.items() if value is not None}
