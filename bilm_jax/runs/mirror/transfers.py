"""Which files a mirror holds, and the order in which they travel, so that a kill harms nothing.

The mirrored folder is a run, or holds runs. A mirror has the same layout. As in any run in a
bucket, a checkpoint counts there only once it has its commit file.
"""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from etils import epath

from bilm_jax.io.folders import can_rename_folders
from bilm_jax.io.paths import copy_file, file_sizes, read_file, remove_files, replace_file
from bilm_jax.runs.lease import read_status
from bilm_jax.runs.run import COMMIT_FILE, Run

_SUBRUN = r"(stable/|(cooled|trials)/[\w.+-]+(?<!\.)/)?"
# Anything else in the folder is the user's own or a tracker's, and may hold a credential.
_SMALL_FILE = re.compile(
    _SUBRUN + r"(run\.json|reach\.json|vocab\.txt|tokenizer\.model|metrics\.jsonl|evaluations\.json"
    r"|status\.json|tracker-id\.txt|tuned\.yaml|trials\.png|launch/[\w-]+\.log"
    r"|(tensorboard|profile)(/[^./][^/]*)+)"
)
_CHECKPOINT_FILE = re.compile(
    rf"(?P<run>{_SUBRUN})checkpoints/(?P<step>\d+)/(?P<name>[^./][^/]*(/[^./][^/]*)*)"
)
_MANIFESTS = ("run.json", "reach.json")
_STATUS = "status.json"
_STREAMS = 8

Sizes = dict[str, int]
"""The bytes of each file, by its name."""


class Checkpoint(NamedTuple):
    run: str
    """The run's path within the folder, which is empty if the folder is itself the run."""
    step: int

    def within(self, folder: epath.Path) -> epath.Path:
        return folder / self.run / "checkpoints" / str(self.step)


def holds_a_run(folder: epath.Path) -> bool:
    return any(PurePosixPath(name).name in _MANIFESTS for name in _small_files(file_sizes(folder)))


def checkpoints_in(folder: epath.Path) -> dict[Checkpoint, Sizes]:
    """The unfinished ones of a bucket are among them."""
    found = defaultdict[Checkpoint, Sizes](dict)
    for path, size in file_sizes(folder).items():
        if match := _CHECKPOINT_FILE.fullmatch(path):
            found[Checkpoint(match["run"], int(match["step"]))][match["name"]] = size
    return dict(found)


def upload_small_files(folder: epath.Path, mirror: epath.Path, sent: dict[str, object]) -> None:
    """Uploads all but the checkpoints. `sent` remembers the files that have not changed since."""
    for name in _small_files(file_sizes(folder)):
        with contextlib.suppress(FileNotFoundError):
            stat = os.stat(folder / name)
            version = stat.st_size, stat.st_mtime_ns
            if sent.get(name) != version:
                replace_file(mirror / name, read_file(folder / name))
                sent[name] = version


def upload_checkpoint(
    folder: epath.Path,
    mirror: epath.Path,
    checkpoint: Checkpoint,
    present: Sizes,
    before_commit: Callable[[], None],
) -> Sizes:
    """Completes the mirror's copy, which has the files `present`. Returns what it has then.

    All files are opened first. So the run may prune the checkpoint meanwhile, and even uploads
    that are slower than the saves come to an end.
    """
    source = checkpoint.within(folder)
    target = checkpoint.within(mirror)
    with contextlib.ExitStack() as stack:
        sizes = {name: size for name, size in file_sizes(source).items() if name[0] != "."}
        try:
            files = {name: stack.enter_context(Path(source, name).open("rb")) for name in sizes}
        except FileNotFoundError:
            return present
        if checkpoint.step not in Run(folder / checkpoint.run).steps():
            return present  # it is being saved or pruned, so some files may be missing

        if not present.items() <= sizes.items():  # another save of this step, with other files
            remove_checkpoint(mirror, checkpoint, present)
            present = {}

        def upload(name: str, file: IO[bytes]) -> None:
            replace_file(target / name, file.read())

        # Only the data files have random names, which tell them from those of another save.
        missing = [x for x in sizes if x != COMMIT_FILE and not (x in present and "/d/" in x)]
        _side_by_side(lambda name: upload(name, files[name]), missing)
        before_commit()
        upload(COMMIT_FILE, files[COMMIT_FILE])
    return sizes


def remove_checkpoint(mirror: epath.Path, checkpoint: Checkpoint, present: Sizes) -> None:
    remove_files(checkpoint.within(mirror), sorted(present, key=lambda name: name != COMMIT_FILE))


def is_pruned(folder: epath.Path, checkpoint: Checkpoint) -> bool:
    """Whether the run has let the checkpoint go, and has not merely lost it."""
    run = Run(folder / checkpoint.run)
    steps = run.steps()
    has_ended = read_status(run).get("state") in ("finished", "diverged")
    return checkpoint.step not in steps and (has_ended or max(steps, default=0) > checkpoint.step)


def download_what_is_ahead(folder: epath.Path, mirror: epath.Path) -> list[Checkpoint]:
    """Brings each run up to its mirror's latest checkpoint, and returns the checkpoints fetched."""

    def latest(run: str) -> int:
        return max(Run(folder / run).steps(), default=-1)

    whole = {x: sizes for x, sizes in checkpoints_in(mirror).items() if COMMIT_FILE in sizes}
    behind = {checkpoint.run for checkpoint in whole if checkpoint.step > latest(checkpoint.run)}

    for name in _small_files(file_sizes(mirror)):
        run = re.match(_SUBRUN, name)[0]  # type: ignore[index]
        is_outdated = run in behind and not name.startswith("launch/")
        # The folder's own status is the heartbeat of the job that is running here.
        if name != _STATUS and (is_outdated or not Path(folder, name).exists()):
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            replace_file(folder / name, read_file(mirror / name))

    # The latest comes last, so that a run counts as behind until it has them all.
    wanted = [x for x in sorted(whole) if x.run in behind]
    wanted = [x for x in wanted if x.step not in Run(folder / x.run).steps()]
    for checkpoint in wanted:
        _download_checkpoint(folder, mirror, checkpoint, whole[checkpoint])
    return wanted


def copy_checkpoint(source: epath.Path, target: Path, names: Iterable[str]) -> None:
    others = [name for name in names if name != COMMIT_FILE]
    _side_by_side(lambda name: copy_file(source / name, target / name), others)
    copy_file(source / COMMIT_FILE, target / COMMIT_FILE)


def _download_checkpoint(
    folder: epath.Path, mirror: epath.Path, checkpoint: Checkpoint, names: Iterable[str]
) -> None:
    run = Run(folder / checkpoint.run)
    target = Path(checkpoint.within(folder))
    if can_rename_folders(Path(run.path)):
        # A job that starts removes a folder of this name, as it does an unfinished save.
        draft = Path(f"{target}.orbax-checkpoint-tmp-mirror")
        copy_checkpoint(checkpoint.within(mirror), draft, names)
        draft.rename(target)
    else:
        replace_file(run.no_renames_marker, b"")
        copy_checkpoint(checkpoint.within(mirror), target, names)


def _small_files(names: Iterable[str]) -> list[str]:
    """The manifests come first, since a folder without one would pass for the user's own."""
    found = sorted(filter(_SMALL_FILE.fullmatch, names), key=lambda name: name.count("/"))
    return sorted(found, key=lambda name: PurePosixPath(name).name not in _MANIFESTS)


def _side_by_side(transfer: Callable[[str], None], names: list[str]) -> None:
    with ThreadPoolExecutor(_STREAMS) as pool:
        list(pool.map(transfer, names))
