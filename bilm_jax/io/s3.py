"""Which errors of an S3 store may pass, and which the user must mend.

s3fs turns the store's answers into `OSError`s, with botocore's own error as their cause.
"""

import sys
from typing import Any

from bilm_jax.errors import BilmError

_ASKS_TO_WAIT = (408, 429)
_DENIED = (400, 401, 403)
_VARIABLES = "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and, outside AWS, AWS_ENDPOINT_URL"


def is_outage(error: BaseException) -> bool:
    if (kinds := _botocore_errors()) is None:
        return False
    if isinstance(error, kinds.ClientError):
        return _status(error) >= 500 or _status(error) in _ASKS_TO_WAIT
    return isinstance(error, kinds.ConnectionError | kinds.HTTPClientError)


def refusal(error: BaseException) -> BilmError | None:
    """The store's own message is left out, since it may repeat a key."""
    if (kinds := _botocore_errors()) is None:
        return None
    if isinstance(error, kinds.NoCredentialsError | kinds.PartialCredentialsError):
        return BilmError(f"There are no credentials for s3://. Set {_VARIABLES}.")
    if isinstance(error, kinds.ProfileNotFound | kinds.ParamValidationError):
        return BilmError(f"s3:// cannot be used: {error}")
    answer: Any = error.__cause__
    if not isinstance(answer, kinds.ClientError):
        return None
    code = answer.response["Error"].get("Code")
    if code == "NoSuchBucket":
        return BilmError("The S3 store has no such bucket. Check its name, or create it first.")
    if _status(answer) in _DENIED and code != "RequestTimeout":
        return BilmError(
            f"The S3 store refused {answer.operation_name} ({code}). Check {_VARIABLES}, and that "
            "the key may read, write, list and delete there."
        )
    return None


def _status(answer: Any) -> int:
    return int(answer.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))


def _botocore_errors() -> Any:
    """botocore is optional, and has raised nothing unless it has been imported."""
    return sys.modules.get("botocore.exceptions")
