"""An object store in an S3 bucket."""

import base64
import io
from collections.abc import Callable
from functools import partial
from typing import IO, Any, TypeVar, cast

import boto3
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from botocore.response import StreamingBody
from urllib3.exceptions import HTTPError

from fireyard.model import limits
from fireyard.model.storage import LINK_SECONDS, Link
from fireyard.objects.stalls import StallTimeout
from fireyard.objects.versions import ObjectVersion

Result = TypeVar("Result")

_CLIENT = Config(
    retries={"mode": "standard"},
    connect_timeout=10,
    max_pool_connections=32,
    signature_version="s3v4",
)
# This is the smallest part that S3 takes. An upload holds a few parts in memory.
_PART_BYTES = 5 * limits.MIB
_PARTS_AT_ONCE = 4
# A transfer has stalled if it moves less than one step in this time. boto3 reports an upload's
# progress in steps of the same size.
_STALL_SECONDS = 60
_STEP_BYTES = 256 * limits.KIB


class S3Store:
    """A bucket, reached with the credentials, region and endpoint that boto3 finds.

    A transfer may take any time in total, and fails only when it stops making progress.
    """

    def __init__(
        self, bucket: str, part_bytes: int = _PART_BYTES, stall_seconds: float = _STALL_SECONDS
    ) -> None:
        self._uploads = TransferConfig(
            multipart_threshold=part_bytes,
            multipart_chunksize=part_bytes,
            max_concurrency=_PARTS_AT_ONCE,
        )
        self._uploads.max_in_memory_upload_chunks = _PARTS_AT_ONCE
        self._bucket = bucket
        self._stall_seconds = stall_seconds
        session = boto3.Session()
        self._s3 = session.client("s3", config=_CLIENT)
        if self._s3.meta.endpoint_url.endswith(".amazonaws.com") and "." not in bucket:
            # boto3 otherwise signs links for the global endpoint, which redirects to a new bucket's
            # region for the first hours, and which a VPC's S3 endpoint does not serve.
            regional = _CLIENT.merge(Config(s3={"addressing_style": "virtual"}))
            self._s3 = session.client("s3", config=regional)

    def exists(self, key: str) -> bool:
        """Return whether the bucket has the object."""
        return self.version_of(key) is not None

    def version_of(self, key: str) -> ObjectVersion | None:
        """Return the object's size and ETag, or None if there is no such object."""
        try:
            found = self._call(key, lambda: self._s3.head_object(Bucket=self._bucket, Key=key))
        except FileNotFoundError:
            return None
        return ObjectVersion(found["ContentLength"], found["ETag"])

    def open(self, key: str) -> io.BufferedIOBase:
        """Start a download, which resumes from its offset if the connection fails."""
        first = self._call(key, lambda: self._s3.get_object(Bucket=self._bucket, Key=key))

        def reopen(offset: int) -> StreamingBody:
            return self._s3.get_object(
                Bucket=self._bucket, Key=key, Range=f"bytes={offset}-", IfMatch=first["ETag"]
            )["Body"]

        download = _Download(first["Body"], reopen, partial(self._call, key))
        return io.BufferedReader(download, limits.MIB)

    def put(self, key: str, source: io.BufferedIOBase) -> None:
        """Upload the object, in parts if it is large."""
        stall = StallTimeout(self._stall_seconds)

        def upload() -> None:
            self._s3.upload_fileobj(
                cast(IO[bytes], _Upload(source, stall)),
                *(self._bucket, key),
                Callback=lambda _: stall.note_progress(),
                Config=self._uploads,
            )

        self._call(key, upload, stall=stall)

    def list(self, prefix: str) -> dict[str, ObjectVersion]:
        """Return the size and ETag of each object under the prefix."""
        paginator = self._s3.get_paginator("list_objects_v2")
        pages = iter(paginator.paginate(Bucket=self._bucket, Prefix=prefix))
        found = {}
        while page := self._call(prefix, lambda: next(pages, None)):
            for item in page.get("Contents", []):
                found[item["Key"]] = ObjectVersion(item["Size"], item["ETag"])
        return found

    def link_to_read(self, key: str) -> Link:
        """Sign a URL for `GET`."""
        return Link(key=key, url=self._sign("get_object", key))

    def link_to_write(self, key: str, sha256: str, size: int) -> Link:
        """Sign a URL for `PUT`. S3 rejects content that has another size or checksum."""
        checksum = base64.b64encode(bytes.fromhex(sha256)).decode()
        url = self._sign("put_object", key, ChecksumSHA256=checksum, ContentLength=size)
        return Link(key=key, url=url, headers={"x-amz-checksum-sha256": checksum})

    def delete(self, key: str) -> None:
        """Delete the object, if it exists."""
        self._call(key, lambda: self._s3.delete_object(Bucket=self._bucket, Key=key))

    def _sign(self, method: str, key: str, **parameters: object) -> str:
        try:
            return self._s3.generate_presigned_url(
                method, {"Bucket": self._bucket, "Key": key, **parameters}, LINK_SECONDS
            )
        except BotoCoreError as error:  # There are no credentials.
            raise OSError(f"s3://{self._bucket}/{key}: {error}") from error

    def _call(
        self,
        key: str,
        call: Callable[[], Result],
        after_stall: Callable[[], object] | None = None,
        stall: StallTimeout | None = None,
    ) -> Result:
        """Run a request, and turn its failure or stall into an OSError that names the object."""
        try:
            return (stall or StallTimeout(self._stall_seconds)).run(call, after_stall)
        except (Boto3Error, BotoCoreError, ClientError, HTTPError, TimeoutError) as error:
            code = error.response["Error"].get("Code") if isinstance(error, ClientError) else None
            kind = FileNotFoundError if code in ("404", "NoSuchKey") else OSError
            raise kind(f"s3://{self._bucket}/{key}: {error}") from error


class _Upload:
    """An upload's source. Time spent waiting for the source is not a stall of the store."""

    def __init__(self, source: io.BufferedIOBase, stall: StallTimeout) -> None:
        self._source = source
        self._stall = stall

    def read(self, size: int = -1) -> bytes:
        with self._stall.paused():
            return self._source.read(size)


class _Download(io.RawIOBase):
    """An object's content. If a connection delivers data and then fails, a new one continues."""

    def __init__(
        self,
        body: StreamingBody,
        reopen: Callable[[int], StreamingBody],
        call: Callable[..., Any],
    ) -> None:
        self._body: StreamingBody | None = body
        self._reopen = reopen
        self._call = call
        self._offset = self._opened_at = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = min(len(buffer), _STEP_BYTES)
        try:
            data = self._read(size)
        except OSError:
            if self._offset == self._opened_at:
                raise
            data = self._read(size)
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)

    def close(self) -> None:
        if self._body is not None:
            self._body.close()
        super().close()

    def _read(self, size: int) -> bytes:
        # Closing a body waits for its reader, so a stalled read keeps the body and closes it later.
        body, self._body = self._body, None
        if body is None:
            self._opened_at = self._offset
            body = self._call(partial(self._reopen, self._offset))
        data: bytes = self._call(partial(body.read, size), body.close)
        self._body = body
        return data
