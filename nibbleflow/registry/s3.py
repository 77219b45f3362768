"""Storage in an S3 bucket. Endpoint, region and keys come from boto3's usual settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import boto3
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore import exceptions
from botocore.config import Config

from nibbleflow.errors import NibbleflowError, UnreachableError, UsageError
from nibbleflow.registry.storage import S3_SCHEME

TRANSFER = TransferConfig(multipart_chunksize=32 << 20, max_concurrency=8)
CLIENT = Config(retries={"mode": "standard", "max_attempts": 4}, max_pool_connections=32, connect_timeout=10)
LOST_RACE = ("PreconditionFailed", "ConditionalRequestConflict")


class S3Storage:
    def __init__(self, location: str) -> None:
        self._bucket, _, prefix = location[len(S3_SCHEME) :].partition("/")
        self._prefix = [part for part in prefix.split("/") if part]
        if not self._bucket or {".", ".."} & {*self._prefix}:
            raise UsageError(f"{location!r} is not of the form s3://BUCKET/PREFIX.")
        with self._errors(""):
            self._client = boto3.session.Session().client("s3", config=CLIENT)

    def url(self, key: str) -> str:
        return f"{S3_SCHEME}{self._bucket}/{self._key(key)}"

    def local_path(self, key: str) -> None:
        return None

    def read(self, key: str) -> bytes | None:
        with self._errors(key):
            try:
                return self._client.get_object(Bucket=self._bucket, Key=self._key(key))["Body"].read()
            except self._client.exceptions.NoSuchKey:
                return None

    def create(self, key: str, content: bytes) -> bool:
        with self._errors(key):
            try:
                self._client.put_object(
                    Bucket=self._bucket, Key=self._key(key), Body=content, IfNoneMatch="*"
                )
            except exceptions.ClientError as error:
                if error.response["Error"]["Code"] not in LOST_RACE:
                    raise
                # A retry after a lost reply loses to its own first attempt.
                return (
                    error.response["ResponseMetadata"].get("RetryAttempts", 0) > 0
                    and self.read(key) == content
                )
        return True

    def upload(self, key: str, path: Path) -> None:
        with self._errors(key):
            self._client.upload_file(str(path), self._bucket, self._key(key), Config=TRANSFER)

    def download(self, key: str, path: Path) -> None:
        with self._errors(key):
            self._client.download_file(self._bucket, self._key(key), str(path), Config=TRANSFER)

    def files(self, prefix: str) -> dict[str, int]:
        found = ((entry["Key"].rpartition("/")[2], entry["Size"]) for entry in self._list(prefix, "Contents"))
        return {name: size for name, size in found if name and not name.startswith(".")}

    def folders(self, prefix: str) -> list[str]:
        return [entry["Prefix"].split("/")[-2] for entry in self._list(prefix, "CommonPrefixes")]

    def _key(self, key: str) -> str:
        return "/".join([*self._prefix, key] if key else self._prefix)

    def _list(self, prefix: str, section: str) -> list[dict[str, Any]]:
        with self._errors(prefix):
            pages = self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=f"{self._key(prefix)}/".lstrip("/"), Delimiter="/"
            )
            return [entry for page in pages for entry in page.get(section, [])]

    @contextmanager
    def _errors(self, key: str) -> Iterator[None]:
        try:
            yield
        except (exceptions.BotoCoreError, exceptions.ClientError, Boto3Error) as error:
            response = getattr(error, "response", None) or getattr(error.__context__, "response", None) or {}
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            if status >= 500 or isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError):
                raise UnreachableError(f"S3 did not answer for {self.url(key)}: {error}") from None
            raise NibbleflowError(
                f"S3 failed for {self.url(key)}: {error}. Check the bucket, the keys and AWS_ENDPOINT_URL."
            ) from None
