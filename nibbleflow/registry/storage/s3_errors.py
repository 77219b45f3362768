"""Turns boto3's errors into nibbleflow's, which name the cause and say whether a retry may help."""

from collections.abc import Iterator
from contextlib import contextmanager

from boto3.exceptions import Boto3Error, RetriesExceededError
from botocore import exceptions

from nibbleflow.errors import NibbleflowError, UnreachableError

STREAM_ERRORS = (
    exceptions.ResponseStreamingError,
    exceptions.IncompleteReadError,
    exceptions.ReadTimeoutError,
)
CONNECTION_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    RetriesExceededError,
    *STREAM_ERRORS,
)
RENEWAL_ERRORS = (exceptions.CredentialRetrievalError, exceptions.TokenRetrievalError, exceptions.SSOError)
EXPIRED_CODES = ("ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired")
# MinIO forgets temporary keys once they have expired.
UNKNOWN_KEY_CODES = ("InvalidAccessKeyId", "InvalidToken", "InvalidTokenId")
RENEW = "Renew them, and run the same command again."
NOT_IMPLEMENTED = 501


def error_code(error: exceptions.ClientError) -> str:
    """Return S3's code for an error, such as NoSuchKey."""
    return error.response.get("Error", {}).get("Code", "")


def is_refusal(error: exceptions.ClientError) -> bool:
    """Say whether the server refuses this very request, whenever it is sent and however fresh the keys."""
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    return not _is_transient(status) and error_code(error) not in (*EXPIRED_CODES, *UNKNOWN_KEY_CODES)


@contextmanager
def translating_errors(url: str) -> Iterator[None]:
    """Turn boto3's errors about an object into NibbleflowError, or UnreachableError if a retry may help."""
    try:
        yield
    except (exceptions.BotoCoreError, exceptions.ClientError, Boto3Error) as error:
        raise _translate(error, url) from None
    except RuntimeError as error:
        if "still expired" not in str(error):  # botocore has no class for credentials that it cannot renew
            raise
        raise NibbleflowError(f"The credentials for {url} have expired. {RENEW}") from None


def _translate(error: Exception, url: str) -> NibbleflowError:
    response = getattr(error, "response", None) or getattr(error.__context__, "response", None) or {}
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    code = response.get("Error", {}).get("Code")
    if code in EXPIRED_CODES or isinstance(error, RENEWAL_ERRORS):
        return NibbleflowError(f"The credentials for {url} have expired: {error} {RENEW}")
    if code in UNKNOWN_KEY_CODES:
        return NibbleflowError(f"The credentials for {url} are wrong, or have expired: {error} {RENEW}")
    if status == 507:
        return NibbleflowError(f"S3 has no room for {url}: {error}")
    # Without its body, a 404 does not say whether the object or the whole bucket is missing.
    lacks_body = code == "404" and getattr(error, "operation_name", None) == "GetObject"
    if _is_transient(status) or lacks_body or isinstance(error, CONNECTION_ERRORS):
        return UnreachableError(f"S3 did not answer for {url}: {error}")
    return NibbleflowError(f"S3 failed for {url}: {error}. Check the bucket, the keys and AWS_ENDPOINT_URL.")


def _is_transient(status: int) -> bool:
    return status == 429 or (status >= 500 and status != NOT_IMPLEMENTED)
