"""What a TPU job keeps in its run's folder, from which any machine can follow it or stop it."""

import re
from dataclasses import asdict, dataclass, field

from typing_extensions import TypedDict

from bilm_jax.io.manifests import manifest_text, parse_manifest
from bilm_jax.launch.tpu.gcloud import download, upload
from bilm_jax.launch.tpu.slices import Slice

_REPORT = re.compile(r"^bilm-report (\S+) (\w+) (\d+)\n", re.MULTILINE)


@dataclass
class Reports:
    """What `launch/tpu-worker.sh` has sent from each worker, by host name."""

    heartbeats: dict[str, int] = field(default_factory=dict)
    exit_codes: dict[str, int] = field(default_factory=dict)
    last_lines: dict[str, list[str]] = field(default_factory=dict)
    stop_requested: bool = False

    @property
    def ending(self) -> bool:
        return self.stop_requested or bool(self.exit_codes)


class _Manifest(TypedDict):
    slice: Slice
    script: str
    max_restarts: int


@dataclass(frozen=True)
class TpuRecord:
    run: str
    slice: Slice
    script: str
    """Every worker runs this, on a replacement for the slice too."""
    max_restarts: int

    @classmethod
    def read(cls, run: str) -> "TpuRecord | None":
        if not (text := download(url := record_url(run))):
            return None
        content = parse_manifest(text, "tpu job", _Manifest, url)
        return cls(run, content["slice"], content["script"], content["max_restarts"])

    def write(self) -> None:
        content = {key: value for key, value in asdict(self).items() if key != "run"}
        upload(record_url(self.run), manifest_text("tpu job", content).encode())

    @property
    def folder(self) -> str:
        return launch_folder(self.run, self.slice)

    def reports(self) -> Reports:
        reports, (_, *parts) = Reports(), _REPORT.split(download(f"{self.folder}/reports/*"))
        for first in range(0, len(parts), 4):
            host, kind, number, lines = parts[first : first + 4]
            if kind == "running":
                reports.heartbeats[host] = int(number)
            elif kind == "ended":
                reports.exit_codes[host], reports.last_lines[host] = int(number), lines.splitlines()
            else:
                reports.stop_requested = True
        return reports

    def request_stop(self) -> None:
        """Workers save and stop once any report's name begins with `ended`."""
        upload(f"{self.folder}/reports/ended-on-request", b"bilm-report launcher stop 0\n")


def record_url(run: str) -> str:
    return f"{run}/launch/tpu.json"


def launch_folder(run: str, slice_: Slice) -> str:
    return f"{run}/launch/{slice_.launch_id}"
