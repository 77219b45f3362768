"""Sends one file to S3 in parts, carrying on from those that an earlier attempt left."""

import base64
import hashlib
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from botocore.exceptions import ClientError

from nibbleflow.errors import CheckpointError
from nibbleflow.files.hashing import HASH_BLOCK, block_digest, file_digest
from nibbleflow.registry.storage.interface import PART_BYTES, Storage, Upload

HASH_FIELD = "xxh3"
MOST_PARTS = 10_000
Part = dict[str, Any]


def code_of(error: ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "")


class ObjectUpload:
    def __init__(self, client: Any, at: dict[str, str], storage: Storage, upload: Upload) -> None:
        self._client = client
        self._at = at
        self._storage = storage
        self._upload = upload
        self._part_bytes = PART_BYTES * max(1, -(-upload.record.size // (PART_BYTES * MOST_PARTS)))
        self._described: dict[str, Any] = {"Metadata": {HASH_FIELD: upload.record.xxh3}}
        # Servers without CRC32 are reached by setting AWS_REQUEST_CHECKSUM_CALCULATION=when_required.
        self._has_crc = client.meta.config.request_checksum_calculation == "when_supported"

    def run(self, is_there: Callable[[], bool]) -> None:
        upload = self._upload
        if upload.record.size <= self._part_bytes:
            upload.parts.submit(self._send_whole).result()
            return
        upload_id, earlier = self._begin()
        try:
            send = partial(self._send_part, upload_id, earlier)
            sent = list(upload.parts.map(send, range(1, -(-upload.record.size // self._part_bytes) + 1)))
            upload.require(file_digest(digest for _, digests in sent for digest in digests))
            parts = {"Parts": [part for part, _ in sent]}
            self._client.complete_multipart_upload(**self._at, UploadId=upload_id, MultipartUpload=parts)
        except CheckpointError:
            self._storage.abandon_upload(upload.note)
            raise
        except ClientError as error:
            # Completed by another push of this version, or by an attempt whose reply was lost.
            if code_of(error) != "NoSuchUpload" or not is_there():
                raise
        self._storage.delete(upload.note)

    def _begin(self) -> tuple[str, dict[int, Part]]:
        """The id is kept in the store, because servers differ in how they list unfinished uploads."""
        if note := self._storage.read(self._upload.note):
            upload_id = note.decode().rpartition("\n")[2]
            with suppress(self._client.exceptions.NoSuchUpload):
                pages = self._client.get_paginator("list_parts").paginate(**self._at, UploadId=upload_id)
                return upload_id, {
                    part["PartNumber"]: part for page in pages for part in page.get("Parts", [])
                }
        algorithm = {"ChecksumAlgorithm": "CRC32"} if self._has_crc else {}
        upload_id = self._client.create_multipart_upload(**self._at, **self._described, **algorithm)[
            "UploadId"
        ]
        self._storage.write(self._upload.note, f"{self._at['Key']}\n{upload_id}".encode())
        return upload_id, {}

    def _send_whole(self) -> None:
        content, digests = self._read(0)
        self._upload.require(file_digest(digests))
        self._client.put_object(**self._at, **self._described, **self._checksum(content), Body=content)
        self._upload.progress(len(content))

    def _send_part(self, upload_id: str, earlier: dict[int, Part], number: int) -> tuple[Part, list[bytes]]:
        content, digests = self._read((number - 1) * self._part_bytes)
        checksum = self._checksum(content)
        part = earlier.get(number)
        if not (part and _is_part(part, content, checksum)):
            part = self._client.upload_part(
                **self._at, **checksum, UploadId=upload_id, PartNumber=number, Body=content
            )
        self._upload.progress(len(content))
        checksum.pop("ContentMD5", None)
        return {"PartNumber": number, "ETag": part["ETag"], **checksum}, digests

    def _read(self, start: int) -> tuple[bytes, list[bytes]]:
        with self._upload.path.open("rb") as file:
            file.seek(start)
            view = memoryview(content := file.read(self._part_bytes))
        return content, [block_digest(view[at : at + HASH_BLOCK]) for at in range(0, len(view), HASH_BLOCK)]

    def _checksum(self, content: bytes) -> dict[str, str]:
        if self._has_crc:
            return {"ChecksumCRC32": base64.b64encode(zlib.crc32(content).to_bytes(4, "big")).decode()}
        return {"ContentMD5": base64.b64encode(hashlib.md5(content, usedforsecurity=False).digest()).decode()}


def _is_part(listed: Part, content: bytes, checksum: dict[str, str]) -> bool:
    if "ChecksumCRC32" in listed:
        return (listed["Size"], listed["ChecksumCRC32"]) == (len(content), checksum.get("ChecksumCRC32"))
    return listed["ETag"].strip('"') == hashlib.md5(content, usedforsecurity=False).hexdigest()
