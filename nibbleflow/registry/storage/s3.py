"""Storage in an S3 bucket. Endpoint, region and keys come from boto3's usual settings."""

import time
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import boto3
from boto3.s3.transfer import TransferConfig
from botocore import UNSIGNED, exceptions
from botocore.config import Config

from nibbleflow.errors import NibbleflowError, UnreachableError, UsageError
from nibbleflow.files.hashing import FileRecord
from nibbleflow.registry.storage.interface import PROBE_PREFIX, S3_SCHEME, ObjectInfo, Upload
from nibbleflow.registry.storage.s3_errors import STREAM_ERRORS, error_code, is_refusal, translating_errors
from nibbleflow.registry.storage.s3_upload import HASH_FIELD, ObjectUpload, abort_recorded_upload
from nibbleflow.settings import bypass_proxy_for_loopback

ATTEMPTS = 5
DOWNLOAD_CONFIG = TransferConfig(multipart_chunksize=32 << 20, max_concurrency=8)
COPY_CONFIG = TransferConfig(multipart_threshold=4 << 30, multipart_chunksize=512 << 20)
CLIENT_CONFIG = Config(
    retries={"mode": "standard", "total_max_attempts": ATTEMPTS},
    max_pool_connections=32,
    connect_timeout=10,
    read_timeout=60,
    s3={"payload_signing_enabled": False},  # each part carries a signed checksum instead
)
NOT_FOUND_CODES = ("404", "NoSuchKey")
CONDITION_CODES = ("PreconditionFailed", "ConditionalRequestConflict")
CONTENT_TYPES = {".html": "text/html; charset=utf-8", ".json": "application/json"}

_probed_buckets: set[tuple[str, str]] = set()  # by endpoint and name, those that honour If-None-Match


class S3Storage:
    """A `Storage` whose objects are under a prefix of an S3 bucket."""

    def __init__(self, location: str) -> None:
        self._bucket, _, prefix = location[len(S3_SCHEME) :].partition("/")
        self._prefix = [part for part in prefix.split("/") if part]
        if "@" in self._bucket:
            raise UsageError("An s3:// address cannot hold keys. Give them in the AWS_* variables.")
        if not self._bucket or "." in self._prefix or ".." in self._prefix:
            raise UsageError(f"{location!r} is not of the form s3://BUCKET/PREFIX.")
        bypass_proxy_for_loopback()
        with self._translating_errors(""):
            self._client = boto3.session.Session().client("s3", config=CLIENT_CONFIG)
        self._identity = (self._client.meta.endpoint_url, self._bucket)

    def url(self, key: str) -> str:
        return f"{S3_SCHEME}{self._bucket}/{self._full_key(key)}"

    def link(self, key: str, signed_seconds: int | None = None) -> str:
        # Unless it is told otherwise, boto3 signs links with version 2, which newer buckets refuse.
        config = CLIENT_CONFIG.merge(Config(signature_version="s3v4" if signed_seconds else UNSIGNED))
        parameters = self._address(key)
        if signed_seconds:  # an earlier nibbleflow stored its pages without a type
            parameters["ResponseContentType"] = _content_type(key)
        with self._translating_errors(key):
            client = boto3.session.Session().client("s3", config=config)
            return client.generate_presigned_url("get_object", parameters, ExpiresIn=signed_seconds)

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
        if self._identity not in _probed_buckets:
            self.require_writable(key.rpartition("/")[0])
        for attempt in range(ATTEMPTS):
            with self._translating_errors(key):
                try:
                    self._client.put_object(
                        **self._address(key), Body=content, ContentType=_content_type(key), IfNoneMatch="*"
                    )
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

    def require_writable(self, prefix: str) -> None:
        key = f"{prefix}/{PROBE_PREFIX}{uuid4().hex}".lstrip("/")
        try:
            self.write(key, b"")
        except NibbleflowError as error:
            raise type(error)(f"The store cannot be written. {error}") from None
        try:
            is_conditional = self._refuses_overwriting(key)
        finally:
            with suppress(NibbleflowError):  # it is hidden and empty
                self.delete(key)
        if not is_conditional:
            raise NibbleflowError(
                f"The server of {self.url('')} does not honour If-None-Match on writes, so of two promotions "
                "at once, one could vanish. Use a folder, or a server with conditional writes."
            )
        _probed_buckets.add(self._identity)

    def write(self, key: str, content: bytes) -> None:
        with self._translating_errors(key):
            self._client.put_object(**self._address(key), Body=content, ContentType=_content_type(key))

    def delete(self, key: str) -> None:
        with self._translating_errors(key):
            self._client.delete_object(**self._address(key))

    def keeps_deleted(self) -> bool | None:
        with self._translating_errors(""):
            try:
                status = self._client.get_bucket_versioning(Bucket=self._bucket).get("Status")
            except exceptions.ClientError as error:
                if not is_refusal(error):
                    raise
                return None
        # A bucket whose versioning is suspended still keeps what was written before that.
        return None if status == "Suspended" else status == "Enabled"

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
        with self._translating_errors(resume_key):
            abort_recorded_upload(self._client, self._bucket, self.read(resume_key))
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

    def all_files(self, prefix: str) -> dict[str, ObjectInfo]:
        folder = self._folder_key(prefix)
        return {
            entry["Key"].removeprefix(folder): ObjectInfo(entry["Size"], entry["LastModified"].timestamp())
            for entry in self._list(prefix, "Contents", delimiter="")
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

    def _list(self, prefix: str, section: str, delimiter: str = "/") -> list[dict[str, Any]]:
        """Return one section of the listing of `prefix`, from all of its pages."""
        arguments = {"Bucket": self._bucket, "Prefix": self._folder_key(prefix)}
        if delimiter:
            arguments["Delimiter"] = delimiter
        with self._translating_errors(prefix):
            pages = self._client.get_paginator("list_objects_v2").paginate(**arguments)
            return [entry for page in pages for entry in page.get(section, [])]

    def _folder_key(self, prefix: str) -> str:
        return f"{self._full_key(prefix)}/".lstrip("/")

    def _refuses_overwriting(self, key: str) -> bool:
        """Say whether the server turns down a conditional write of a key that exists."""
        with self._translating_errors(key):
            try:
                self._client.put_object(**self._address(key), Body=b"", IfNoneMatch="*")
            except exceptions.ClientError as error:
                if error_code(error) in CONDITION_CODES:
                    return True
                if error_code(error) != "NotImplemented":
                    raise
        return False

    def _translating_errors(self, key: str) -> AbstractContextManager[None]:
        return translating_errors(self.url(key))


def _content_type(key: str) -> str:
    """Return the type by which a browser shows a page or a record, instead of saving it."""
    return CONTENT_TYPES.get(Path(key).suffix, "application/octet-stream")
