"""Storage in an S3 bucket. Endpoint, region and keys come from boto3's usual settings."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import boto3
from boto3.exceptions import Boto3Error, RetriesExceededError
from boto3.s3.transfer import TransferConfig
from botocore import exceptions
from botocore.config import Config

from nibbleflow.errors import NibbleflowError, UnreachableError, UsageError
from nibbleflow.files.hashing import FileRecord
from nibbleflow.registry.storage.interface import S3_SCHEME, ObjectInfo, Upload
from nibbleflow.registry.storage.s3_upload import HASH_FIELD, ObjectUpload, error_code

ATTEMPTS = 5
DOWNLOAD_CONFIG = TransferConfig(multipart_chunksize=32 << 20, max_concurrency=8)
COPY_CONFIG = TransferConfig(multipart_threshold=4 << 30, multipart_chunksize=512 << 20)
CLIENT_CONFIG = Config(
    retries={"mode": "standard", "total_max_attempts": ATTEMPTS},
    max_pool_connections=32,
    connect_timeout=10,
    s3={"payload_signing_enabled": False},  # each part carries a signed checksum instead
)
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
NOT_FOUND_CODES = ("404", "NoSuchKey")


class S3Storage:
    """A `Storage` whose objects are under a prefix of an S3 bucket."""

    def __init__(self, location: str) -> None:
        self._bucket, _, prefix = location[len(S3_SCHEME) :].partition("/")
        self._prefix = [part for part in prefix.split("/") if part]
        if "@" in self._bucket:
            raise UsageError("An s3:// address cannot hold keys. Give them in the AWS_* variables.")
        if not self._bucket or "." in self._prefix or ".." in self._prefix:
            raise UsageError(f"{location!r} is not of the form s3://BUCKET/PREFIX.")
        with self._translating_errors(""):
            self._client = boto3.session.Session().client("s3", config=CLIENT_CONFIG)

    def url(self, key: str) -> str:
        return f"{S3_SCHEME}{self._bucket}/{self._full_key(key)}"

    def local_path(self, key: str) -> None:
        return None

    def read(self, key: str) -> bytes | None:
        with self._translating_errors(key), suppress(self._client.exceptions.NoSuchKey):
            return self._get(key)
        return None

    def read_range(self, key: str, start: int, length: int) -> bytes:
        with self._translating_errors(key):
            return self._get(key, Range=f"bytes={start}-{start + length - 1}")

    def create(self, key: str, content: bytes) -> bool:
        for attempt in range(ATTEMPTS):
            with self._translating_errors(key):
                try:
                    self._client.put_object(**self._address(key), Body=content, IfNoneMatch="*")
                    return True
                except exceptions.ClientError as error:
                    if error_code(error) == "PreconditionFailed":
                        # A retry after a lost reply loses to its own first attempt.
                        was_retried = attempt or error.response["ResponseMetadata"].get("RetryAttempts")
                        return bool(was_retried) and self.read(key) == content
                    if error_code(error) != "ConditionalRequestConflict":  # which has no winner yet
                        raise
            time.sleep(0.1 * 2**attempt)
        raise UnreachableError(f"S3 kept reporting another write to {self.url(key)}.")

    def write(self, key: str, content: bytes) -> None:
        with self._translating_errors(key):
            self._client.put_object(**self._address(key), Body=content)

    def delete(self, key: str) -> None:
        with self._translating_errors(key):
            self._client.delete_object(**self._address(key))

    def has_file(self, key: str, record: FileRecord) -> bool:
        with self._translating_errors(key):
            try:
                head = self._client.head_object(**self._address(key))
            except exceptions.ClientError as error:
                if error_code(error) not in NOT_FOUND_CODES:
                    raise
                return False
        metadata = {name.lower(): value for name, value in head["Metadata"].items()}
        return head["ContentLength"] == record.size and metadata.get(HASH_FIELD) == record.xxh3

    def upload(self, key: str, upload: Upload) -> None:
        with self._translating_errors(key):
            object_upload = ObjectUpload(self._client, self._address(key), self, upload)
            object_upload.run(is_stored=lambda: self.has_file(key, upload.record))

    def abort_upload(self, resume_key: str) -> None:
        if content := self.read(resume_key):
            key, _, upload_id = content.decode().rpartition("\n")
            with self._translating_errors(resume_key), suppress(self._client.exceptions.NoSuchUpload):
                self._client.abort_multipart_upload(Bucket=self._bucket, Key=key, UploadId=upload_id)
        self.delete(resume_key)

    def copy(self, source: str, key: str, record: FileRecord) -> bool:
        if not self.has_file(source, record):
            return False
        extra_args = {"Metadata": {HASH_FIELD: record.xxh3}, "MetadataDirective": "REPLACE"}
        try:
            with self._translating_errors(key):
                self._client.copy(
                    self._address(source), **self._address(key), ExtraArgs=extra_args, Config=COPY_CONFIG
                )
        except NibbleflowError:
            if self.has_file(source, record):  # or else gc took it meanwhile
                raise
            return False
        return True

    def download(self, key: str, path: Path) -> None:
        with self._translating_errors(key):
            self._client.download_file(self._bucket, self._full_key(key), str(path), Config=DOWNLOAD_CONFIG)

    def files(self, prefix: str, hidden: bool = False) -> dict[str, ObjectInfo]:
        entries = {entry["Key"].rpartition("/")[2]: entry for entry in self._list(prefix, "Contents")}
        return {
            name: ObjectInfo(entry["Size"], entry["LastModified"].timestamp())
            for name, entry in entries.items()
            if name and (hidden or not name.startswith("."))
        }

    def folders(self, prefix: str) -> list[str]:
        return [entry["Prefix"].split("/")[-2] for entry in self._list(prefix, "CommonPrefixes")]

    def _full_key(self, key: str) -> str:
        parts = [*self._prefix, key] if key else self._prefix
        return "/".join(parts)

    def _address(self, key: str) -> dict[str, str]:
        """Return the arguments by which boto3 names an object."""
        return {"Bucket": self._bucket, "Key": self._full_key(key)}

    def _get(self, key: str, **extra_args: str) -> bytes:
        """Download an object, retrying a body that breaks off. boto3 retries only the request."""
        for _ in range(ATTEMPTS - 1):
            body = self._client.get_object(**self._address(key), **extra_args)["Body"]
            with suppress(*STREAM_ERRORS):
                return body.read()
        return self._client.get_object(**self._address(key), **extra_args)["Body"].read()

    def _list(self, prefix: str, section: str) -> list[dict[str, Any]]:
        """Return one section of the listing of `prefix`, from all of its pages."""
        with self._translating_errors(prefix):
            pages = self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=f"{self._full_key(prefix)}/".lstrip("/"), Delimiter="/"
            )
            return [entry for page in pages for entry in page.get(section, [])]

    @contextmanager
    def _translating_errors(self, key: str) -> Iterator[None]:
        """Turn boto3's errors into NibbleflowError, or UnreachableError where a retry may help."""
        try:
            yield
        except (exceptions.BotoCoreError, exceptions.ClientError, Boto3Error) as error:
            response = getattr(error, "response", None) or getattr(error.__context__, "response", None) or {}
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            if status == 507:
                raise NibbleflowError(f"S3 has no room for {self.url(key)}: {error}") from None
            if status >= 500 or status == 429 or isinstance(error, CONNECTION_ERRORS):
                raise UnreachableError(f"S3 did not answer for {self.url(key)}: {error}") from None
            raise NibbleflowError(
                f"S3 failed for {self.url(key)}: {error}. Check the bucket, the keys and AWS_ENDPOINT_URL."
            ) from None
