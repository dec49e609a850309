"""Whose a mirror is: which run it copies, and which machine's folder may write to it.

The folder and its mirror each have a file that says so. The two agree while that folder writes.
"""

import logging
import time
import uuid
from dataclasses import asdict, dataclass, replace

from etils import epath

from bilm_jax.errors import BilmError
from bilm_jax.io.manifests import read_manifest, write_manifest
from bilm_jax.io.paths import PathLike, exists, list_folder, locate
from bilm_jax.runs.lease import is_alive, read_status
from bilm_jax.runs.mirror.transfers import holds_a_run
from bilm_jax.runs.run import Run

_FILE = ".mirror.json"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Owner:
    run: str
    """An id that the run gets when it is first mirrored, and keeps on every machine."""
    writer: str
    """An id that is drawn anew whenever another folder takes over."""
    folder: str
    mirror: str

    @staticmethod
    def of(place: epath.Path) -> "Owner | None":
        return read_manifest(place / _FILE, "mirror", Owner) if exists(place / _FILE) else None

    def write_to(self, place: epath.Path) -> None:
        write_manifest(place / _FILE, "mirror", asdict(self))


def where_it_stands(out: PathLike, mirror: str | None) -> PathLike:
    """The mirror, if `out` is yet to be restored from it, and otherwise `out`. This only reads."""
    if mirror is None or holds_a_run(locate(out)):
        return out
    return mirror if check_owner(locate(out), locate(mirror)) else out


def has_written_before(folder: epath.Path, mirror: epath.Path) -> Owner | None:
    """Tells from the folder alone. A folder that was copied or moved has not."""
    own = Owner.of(folder)
    is_writer = own and own.writer and (own.folder, own.mirror) == (str(folder), str(mirror))
    return own if is_writer else None


def check_owner(folder: epath.Path, mirror: epath.Path) -> Owner | None:
    """Refuses a mirror that holds anything but this run. An empty one has no owner."""
    theirs = Owner.of(mirror)
    if theirs is None and list_folder(mirror):
        raise BilmError(
            f"checkpoint.mirror {mirror} already holds files, and is no run's mirror. Choose "
            "another."
        )
    own = Owner.of(folder)
    if theirs and (own is None or own.run != theirs.run) and holds_a_run(folder):
        raise BilmError(
            f"{mirror} is the mirror of another run, from {theirs.folder}. Choose another "
            "checkpoint.mirror or, to resume that run, a new --out."
        )
    return theirs


def take_over(folder: epath.Path, mirror: epath.Path) -> Owner:
    """Returns the owner that the folder is to become, once it has what the mirror has."""
    theirs = check_owner(folder, mirror)
    if theirs and theirs == has_written_before(folder, mirror):
        return theirs
    if theirs:
        _outwait_other_machine(mirror)
    known = theirs or Owner.of(folder)
    owner = Owner(
        known.run if known else uuid.uuid4().hex, uuid.uuid4().hex, str(folder), str(mirror)
    )
    replace(owner, writer="").write_to(folder)
    return owner


def _outwait_other_machine(mirror: epath.Path) -> None:
    before = read_status(Run(mirror))
    if is_alive(before):
        log.info(f"Waiting up to {before['lease_s']:.0f} s to see whether the last job is alive.")
    while is_alive(status := read_status(Run(mirror))):
        if status != before:
            raise BilmError(
                f"Another job, on {status.get('host', '?')}, is training the run that {mirror} "
                "mirrors. Stop it first, or choose another checkpoint.mirror."
            )
        time.sleep(1)
