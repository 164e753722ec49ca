"""Storage for large payloads: command output, screenshots, git packs and oversized events.

Blobs use the NATS Object Store format, so any NATS client can read them. The object store of nats-py is not used:
its `get` can hang and takes quadratic time, and concurrent `put` calls for one name delete each other's chunks.
"""

import base64
import hashlib
import secrets
import time
from dataclasses import dataclass
from datetime import datetime

import msgspec

from shipfold.bus.jetstream import WRONG_LAST_SEQUENCE_CODE, JetStreamApiError, JetStreamClient
from shipfold.bus.stream_reader import StreamMessage, StreamReader
from shipfold.events.errors import BusUnavailableError, StoreCorruptedError
from shipfold.events.limits import KIB

BUCKET_NAME = "shipfold"
CHUNK_BYTES = 512 * KIB
MAX_INLINE_BYTES = 4 * KIB  # A snapshot up to this size is stored in its info record, which saves a disk write.
RENEWAL_INTERVAL_SECONDS = 600  # Storing a blob older than this again resets its age, so that `gc` retains it.


class _ObjectInfo(msgspec.Struct, omit_defaults=True):
    """The Object Store's info record for one object. The format defines the field names."""

    name: str
    bucket: str
    nuid: str  # The last token of the subject of the object's chunks.
    size: int
    chunks: int
    digest: str
    metadata: dict[str, bytes] = {}  # "data" is the content of an inline blob, which has no chunks.


@dataclass(frozen=True)
class BlobInfo:
    """The name, size in bytes and time of storage of a blob."""

    name: str
    size: int
    store_time: float  # Unix time.
    _object_info: _ObjectInfo
    _sequence: int  # Of the info record.


def _parse_store_time(message: StreamMessage) -> float:
    return datetime.fromisoformat(message.timestamp).timestamp()


def _decode_blob_info(message: StreamMessage) -> BlobInfo:
    object_info = msgspec.json.decode(message.data, type=_ObjectInfo)
    size = object_info.size or len(object_info.metadata.get("data", b""))
    return BlobInfo(object_info.name, size, _parse_store_time(message), object_info, message.sequence)


def _build_info_subject(name: str) -> str:
    return f"$O.{BUCKET_NAME}.M.{base64.urlsafe_b64encode(name.encode()).decode()}"


def _build_chunk_subject(nuid: str) -> str:
    return f"$O.{BUCKET_NAME}.C.{nuid}"


def _compute_digest(data: bytes) -> str:
    return "SHA-256=" + base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode()


def _generate_nuid() -> str:
    return secrets.token_hex(11)


class BlobStore:
    """Immutable named blobs. Writes raise BusUnavailableError if the server rejects them."""

    def __init__(self, jetstream: JetStreamClient, *, is_replicated: bool) -> None:
        self._jetstream = jetstream
        self._reader = StreamReader(jetstream, f"OBJ_{BUCKET_NAME}", is_replicated)

    async def store_blob(self, data: bytes, name: str = "") -> str:
        """Store `data` under `name`, by default its SHA-256 digest, and return the name.

        If the name exists, that blob is renewed and its content is not replaced.
        """
        name = name or hashlib.sha256(data).hexdigest()
        while not await self.renew_blob(name):
            object_info = await self._jetstream.call_with_retry(lambda: self._upload_chunks(name, data))
            if await self._publish_info(object_info, expected_sequence=0):
                break
            stored_blob = await self._find_blob(name)
            if not stored_blob or stored_blob._object_info != object_info:
                await self._purge_subject(_build_chunk_subject(object_info.nuid))
        return name

    async def store_snapshot(self, data: bytes, name: str) -> None:
        """Store `data` as `store_blob` does, in a single request if it is small and `name` is new."""
        object_info = _ObjectInfo(name, BUCKET_NAME, _generate_nuid(), 0, 0, _compute_digest(b""), {"data": data})
        if len(data) > MAX_INLINE_BYTES or not await self._publish_info(object_info, expected_sequence=0):
            await self.store_blob(data, name)

    async def renew_blob(self, name: str) -> bool:
        """Reset the age of blob `name` if it exceeds RENEWAL_INTERVAL_SECONDS. Return whether the blob exists."""
        while blob := await self._find_blob(name):
            is_recent = time.time() - blob.store_time < RENEWAL_INTERVAL_SECONDS
            if is_recent or await self._publish_info(blob._object_info, blob._sequence):
                return True
        return False

    async def has_blob(self, name: str) -> bool:
        return await self._find_blob(name) is not None

    async def read_blob(self, name: str) -> bytes:
        """Return the content of blob `name`. Raise StoreCorruptedError if it is missing or fails its checksum."""
        blob = await self._find_blob(name)
        if not blob:
            raise StoreCorruptedError(f"blob {name} is missing from the store; `shipfold gc` may have deleted it")
        object_info = blob._object_info
        if object_info.metadata:
            return object_info.metadata["data"]
        chunks = await self._reader.read_messages(_build_chunk_subject(object_info.nuid))
        data = b"".join(chunk.data for chunk in chunks)
        actual_digest = _compute_digest(data)
        if actual_digest != object_info.digest:
            raise StoreCorruptedError(
                f"the store is corrupted: checksum mismatch for blob {name}: expected {object_info.digest}, "
                f"got {actual_digest}. Restore it from a backup"
            )
        return data

    async def read_first_chunk(self, blob: BlobInfo) -> bytes:
        """Return the first chunk of `blob`, or its entire content if it is stored inline."""
        chunk = await self._reader.find_first_message(_build_chunk_subject(blob._object_info.nuid))
        return chunk.data if chunk else blob._object_info.metadata.get("data", b"")

    async def list_blobs(self) -> list[BlobInfo]:
        messages = await self._reader.read_messages(f"$O.{BUCKET_NAME}.M.>")
        return [_decode_blob_info(message) for message in messages]

    async def delete_blob(self, blob: BlobInfo) -> bool:
        """Delete `blob` unless it was renewed after it was listed. Return whether it was deleted."""
        await self._purge_subject(_build_info_subject(blob.name), before_sequence=blob._sequence + 1)
        current_blob = await self._find_blob(blob.name)
        if current_blob and current_blob._object_info == blob._object_info:
            return False
        await self._purge_subject(_build_chunk_subject(blob._object_info.nuid))
        return True

    async def delete_orphaned_chunks(self, cutoff_time: float) -> None:
        """Delete the chunks of interrupted uploads and deletions that were last written before `cutoff_time`."""
        chunk_subjects = set(await self._reader.list_subjects(_build_chunk_subject("*")))
        referenced_subjects = {_build_chunk_subject(blob._object_info.nuid) for blob in await self.list_blobs()}
        for subject in chunk_subjects - referenced_subjects:
            last_chunk = await self._reader.find_last_message(subject)
            if last_chunk and _parse_store_time(last_chunk) < cutoff_time:
                await self._purge_subject(subject)

    async def _find_blob(self, name: str) -> BlobInfo | None:
        message = await self._reader.find_last_message(_build_info_subject(name))
        return _decode_blob_info(message) if message else None

    async def _upload_chunks(self, name: str, data: bytes) -> _ObjectInfo:
        """Publish `data` in chunks and return the info record that refers to them.

        Each call uses a new subject, so a retry cannot duplicate a chunk whose acknowledgement was lost.
        """
        nuid = _generate_nuid()
        chunk_size = min(CHUNK_BYTES, self._jetstream.client.max_payload // 2)
        offsets = range(0, len(data), chunk_size)
        for offset in offsets:
            try:
                await self._jetstream.send_request(_build_chunk_subject(nuid), data[offset : offset + chunk_size])
            except JetStreamApiError as error:
                raise BusUnavailableError(f"the NATS server rejected blob {name}: {error}") from error
        return _ObjectInfo(name, BUCKET_NAME, nuid, len(data), len(offsets), _compute_digest(data))

    async def _publish_info(self, object_info: _ObjectInfo, expected_sequence: int) -> bool:
        """Replace the info record at `expected_sequence` (0 for a new blob). Return False on a conflict."""
        subject = _build_info_subject(object_info.name)
        data = msgspec.json.encode(object_info)
        headers = {"Nats-Rollup": "sub", "Nats-Expected-Last-Subject-Sequence": str(expected_sequence)}
        try:
            await self._jetstream.call_with_retry(lambda: self._jetstream.send_request(subject, data, headers))
        except JetStreamApiError as error:
            if error.code != WRONG_LAST_SEQUENCE_CODE:
                raise BusUnavailableError(f"the NATS server rejected blob {object_info.name}: {error}") from error
            return False
        return True

    async def _purge_subject(self, subject: str, before_sequence: int = 0) -> None:
        """Delete the messages on `subject` before `before_sequence`, or all of them if it is 0."""
        request = {"filter": subject, "seq": before_sequence}
        await self._jetstream.call_api(f"STREAM.PURGE.{self._reader.stream_name}", request)
