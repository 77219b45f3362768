"""Uploads one file to S3 in parts, resuming from those that an earlier attempt left."""

import base64
import hashlib
import logging
import math
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

from botocore.exceptions import ClientError

from nibbleflow.errors import CheckpointError
from nibbleflow.files.hashing import HASH_BLOCK, block_digest, file_digest
from nibbleflow.registry.storage.interface import PART_BYTES, Storage, Upload
from nibbleflow.registry.storage.s3_errors import error_code, is_refusal

log = logging.getLogger(__name__)
HASH_FIELD = "xxh3"
MAX_PARTS = 10_000
Part = dict[str, Any]


def abort_recorded_upload(client: Any, bucket: str, resume_state: bytes | None) -> None:
    """Discard the multipart upload that a mark names. A refusal is no error, since it costs only room."""
    key, upload_id = _parse_resume_state(resume_state)
    if not (key and upload_id):
        return
    try:
        client.abort_multipart_upload(Bucket=bucket, Key=key, UploadId=upload_id)
    except ClientError as error:
        if not is_refusal(error):
            raise
        if error_code(error) != "NoSuchUpload":
            log.warning("The parts of an unfinished upload of %s stay in the bucket: %s", key, error)


def _parse_resume_state(resume_state: bytes | None) -> tuple[str, str]:
    """Return the object's key and the upload's id. If the mark is damaged, they are empty or wrong."""
    key, _, upload_id = (resume_state or b"").decode(errors="replace").rpartition("\n")
    return key, upload_id


class ObjectUpload:
    """The upload of one file to the object at `address`, in one request or as a multipart upload."""

    def __init__(self, client: Any, address: dict[str, str], storage: Storage, upload: Upload) -> None:
        self._client = client
        self._address = address
        self._storage = storage
        self._upload = upload
        # Parts grow in steps of PART_BYTES where a file would otherwise have more than S3 allows.
        self._part_bytes = PART_BYTES * max(1, math.ceil(upload.record.size / (PART_BYTES * MAX_PARTS)))
        self._metadata: dict[str, Any] = {"Metadata": {HASH_FIELD: upload.record.xxh3}}
        # Servers without CRC32 are reached by setting AWS_REQUEST_CHECKSUM_CALCULATION=when_required.
        self._uses_crc32 = client.meta.config.request_checksum_calculation == "when_supported"

    def run(self, is_stored: Callable[[], bool]) -> None:
        """Upload the file. `is_stored` says whether the object is in place, should the upload vanish."""
        upload = self._upload
        if upload.record.size <= self._part_bytes:
            upload.part_pool.submit(self._send_single_part).result()
            return
        upload_id, earlier_parts = self._start_or_resume()
        try:
            send = partial(self._send_part, upload_id, earlier_parts)
            num_parts = math.ceil(upload.record.size / self._part_bytes)
            sent = list(upload.part_pool.map(send, range(1, num_parts + 1)))
            upload.require_hash(file_digest(digest for _, digests in sent for digest in digests))
            parts = {"Parts": [part for part, _ in sent]}
            self._client.complete_multipart_upload(**self._address, UploadId=upload_id, MultipartUpload=parts)
        except CheckpointError:
            self._storage.abort_upload(upload.resume_key)
            raise
        except ClientError as error:
            # Completed by another push of this version, or by an attempt whose reply was lost.
            if error_code(error) != "NoSuchUpload" or not is_stored():
                raise
        self._storage.delete(upload.resume_key)

    def _start_or_resume(self) -> tuple[str, dict[int, Part]]:
        """Return the id of the multipart upload, and the parts that it has already, by number.

        The id is kept in the store, because servers differ in how they list unfinished uploads.
        """
        resume_state = self._storage.read(self._upload.resume_key)
        key, upload_id = _parse_resume_state(resume_state)
        if key == self._address["Key"] and upload_id:
            try:
                pages = self._client.get_paginator("list_parts").paginate(**self._address, UploadId=upload_id)
                parts = {part["PartNumber"]: part for page in pages for part in page.get("Parts", [])}
                return upload_id, parts
            except ClientError as error:
                if not is_refusal(error):
                    raise
                if error_code(error) != "NoSuchUpload":
                    log.warning("The upload of %s cannot be resumed, so it starts again: %s", key, error)
                    abort_recorded_upload(self._client, self._address["Bucket"], resume_state)
        algorithm = {"ChecksumAlgorithm": "CRC32"} if self._uses_crc32 else {}
        reply = self._client.create_multipart_upload(**self._address, **self._metadata, **algorithm)
        upload_id = reply["UploadId"]
        self._storage.write(self._upload.resume_key, f"{self._address['Key']}\n{upload_id}".encode())
        return upload_id, {}

    def _send_single_part(self) -> None:
        content, digests = self._read_part(0)
        self._upload.require_hash(file_digest(digests))
        self._client.put_object(**self._address, **self._metadata, **self._checksum(content), Body=content)
        self._upload.progress(len(content))

    def _send_part(
        self, upload_id: str, earlier_parts: dict[int, Part], number: int
    ) -> tuple[Part, list[bytes]]:
        """Upload a part unless S3 has it. Return its entry for the final request, and its block digests."""
        content, digests = self._read_part((number - 1) * self._part_bytes)
        checksum = self._checksum(content)
        part = earlier_parts.get(number)
        if not (part and _part_matches(part, content, checksum)):
            part = self._client.upload_part(
                **self._address, **checksum, UploadId=upload_id, PartNumber=number, Body=content
            )
        self._upload.progress(len(content))
        checksum.pop("ContentMD5", None)
        return {"PartNumber": number, "ETag": part["ETag"], **checksum}, digests

    def _read_part(self, start: int) -> tuple[bytes, list[bytes]]:
        """Return the content of the part at this offset, and the digests of its hash blocks."""
        with self._upload.path.open("rb") as file:
            file.seek(start)
            content = file.read(self._part_bytes)
        view = memoryview(content)
        offsets = range(0, len(view), HASH_BLOCK)
        return content, [block_digest(view[offset : offset + HASH_BLOCK]) for offset in offsets]

    def _checksum(self, content: bytes) -> dict[str, str]:
        """Return the argument by which S3 checks the content."""
        if self._uses_crc32:
            crc32 = zlib.crc32(content).to_bytes(4, "big")
            return {"ChecksumCRC32": base64.b64encode(crc32).decode()}
        md5 = hashlib.md5(content, usedforsecurity=False).digest()
        return {"ContentMD5": base64.b64encode(md5).decode()}


def _part_matches(listed: Part, content: bytes, checksum: dict[str, str]) -> bool:
    """Return whether a part that S3 lists has this content."""
    if "ChecksumCRC32" in listed:
        return listed["Size"] == len(content) and listed["ChecksumCRC32"] == checksum.get("ChecksumCRC32")
    return listed["ETag"].strip('"') == hashlib.md5(content, usedforsecurity=False).hexdigest()
