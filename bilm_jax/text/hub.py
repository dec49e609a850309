"""Datasets on the Hugging Face Hub, named `hf://datasets/OWNER/NAME[@REVISION][/PATH]`."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO
from urllib.parse import unquote

from bilm_jax.errors import BilmError

SCHEME = "hf://"


@dataclass(frozen=True)
class HubDataset:
    name: str
    """As the user wrote it, without the path."""
    repository: str
    commit: str
    """All files come from one commit, even if the dataset changes while they are read."""
    files: list[str]

    def open(self, file: str) -> IO[bytes]:
        """Downloads the file into the Hub's own cache, unless it is there."""
        from huggingface_hub import hf_hub_download

        with explaining_hub_errors(f"{self.name}/{file}", "dataset"):
            path = hf_hub_download(self.repository, file, repo_type="dataset", revision=self.commit)
        return open(path, "rb")


def open_dataset(text: str) -> tuple[HubDataset, str]:
    """Returns the dataset, and the file, folder or glob that `text` names within it."""
    from huggingface_hub import HfApi

    # Only the Hub's own references, such as refs/convert/parquet, have slashes.
    pattern = r"(hf://datasets/([^/@]+/[^/@]+)(?:@(refs/[^/]+/[^/]+|[^/]+))?)(?:/(.*))?"
    if not (parts := re.fullmatch(pattern, text)):
        raise BilmError(f"{text}: write hf://datasets/OWNER/NAME/PATH, where PATH may be a glob.")
    name, repository, revision, inside = parts.groups("")
    with explaining_hub_errors(text, "dataset"):
        commit = str(HfApi().dataset_info(repository, revision=unquote(revision) or None).sha)
        files = HfApi().list_repo_files(repository, repo_type="dataset", revision=commit)
    return HubDataset(name, repository, commit, files), inside


@contextmanager
def explaining_hub_errors(name: str, kind: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.RevisionNotFoundError:
        revision = name.partition("@")[2].partition("/")[0]
        raise BilmError(f"{name}: the repository has no revision '{revision}'.") from None
    except errors.RepositoryNotFoundError:
        raise BilmError(
            f"{name}: the Hub has no such {kind}, or it is private or gated. Check the name, or "
            "log in with `hf auth login`."
        ) from None
    except json.JSONDecodeError:
        raise BilmError(
            f"{name} could not be downloaded: the reply is not the Hub's. A proxy may have "
            "answered with its login page. Check the connection and HF_ENDPOINT."
        ) from None
    except (
        errors.HFValidationError,
        errors.HTTPError,
        errors.EntryNotFoundError,
        errors.OfflineModeIsEnabled,
    ) as error:
        raise BilmError(f"{name} could not be downloaded: {error}") from None
