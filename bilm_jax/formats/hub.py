"""Models on the Hugging Face Hub, named `hf://OWNER/NAME[@REVISION][/PATH]`."""

import re
from pathlib import Path

from bilm_jax.errors import BilmError

SCHEME = "hf://"
# What any of our readers opens. A repository may also hold gigabytes of other things.
_FILES = [
    *("*.json", "*.hdf5", "*.h5", "*tokenizer.model", "*vocab*.txt"),
    *(f"*{name}.safetensors" for name in ("weights", "softmax", "start", "task")),
]


def fetch_from_hub(name: str) -> Path:
    """Downloads what the Hub's own cache lacks, and returns the folder or file there."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    if not (parts := re.fullmatch(r"hf://([^/@]+/[^/@]+)(?:@([^/]+))?(?:/(.*))?", name)):
        raise BilmError(f"{name}: write hf://OWNER/NAME, and optionally @REVISION and /PATH.")
    repository, revision, inside = parts[1], parts[2], (parts[3] or "").strip("/")
    wanted = [inside, *(f"{inside}/{x}" for x in _FILES), "*options.json"] if inside else _FILES
    try:
        path = Path(hub.snapshot_download(repository, revision=revision, allow_patterns=wanted))
    except errors.RevisionNotFoundError:
        raise BilmError(f"{name}: the repository has no revision '{revision}'.") from None
    except errors.RepositoryNotFoundError:
        raise BilmError(
            f"{name}: the Hub has no such model, or it is private or gated. Check the name, or "
            "log in with `hf auth login`."
        ) from None
    except (errors.HFValidationError, errors.HfHubHTTPError, errors.EntryNotFoundError) as error:
        raise BilmError(f"{name} could not be downloaded: {error}") from None
    if not (path / inside).exists():
        raise BilmError(f"{name}: the repository holds no ELMo model there.")
    return path / inside
