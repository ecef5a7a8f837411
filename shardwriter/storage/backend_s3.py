"""S3, and the stores that speak its protocol."""

import errno
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from shardwriter.storage.backend import Backend, Info, Reply, range_header
from shardwriter.storage.request import Request
from shardwriter.storage.retry import http_status
from shardwriter.storage.signed_reads import SignedReads

# Other options may route or secure requests in their own way, and are for s3fs to honour.
_PLAIN_OPTIONS = {"key", "secret", "token", "profile", "anon", "endpoint_url"}
_OUR_LARGE_FILES = ("shard-", "columns/", "history/")  # how the names start of what may be uploaded in parts


class S3Backend(Backend):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, {"use_listings_cache": False, **options})
        self._signed = SignedReads(self._sign) if options.keys() <= _PLAIN_OPTIONS else None
        self._has_conditional_writes = True

    def _object(self, path: str) -> dict[str, Any]:
        bucket, key, version = self.fs.split_path(path)
        return {"Bucket": bucket, "Key": key} | ({"VersionId": version} if version else {})

    def info(self, request: Request, path: str) -> Info:
        """One request. For a name that is no object, s3fs would go on to look for a folder."""
        if not self._object(path)["Key"]:
            return {"type": "directory"}
        head = self.call(request, "call_s3", "head_object", **self._object(path))
        return {**head, "type": "file", "size": head["ContentLength"]}

    def get(self, request: Request, path: str, span: range | None, with_info: bool) -> Reply:
        reply = self._signed.read(request, path, span) if self._signed else None
        if reply:
            return reply
        reply = self.wait(request, self._get(request, path, span))
        if self._signed:
            self._signed.note_fallback()
        return reply

    async def _get(self, request: Request, path: str, span: range | None) -> Reply:
        # This is the coroutine of s3fs's public `call_s3`. Its `cat_file` shows neither progress nor the ETag.
        answer = await self.fs._call_s3("get_object", **self._object(path), **range_header(span))
        request.heard()
        chunks = []
        try:
            while chunk := await answer["Body"].read(1 << 20):
                request.heard()
                chunks.append(chunk)
        finally:
            answer["Body"].close()
        return Reply(b"".join(chunks), {"ETag": answer["ETag"]} if answer.get("ETag") else None)

    def _sign(self, request: Request, path: str, valid_s: int) -> str:
        async def sign() -> str:
            await self.fs.set_session()
            names = self._object(path)
            client = await self.fs.get_s3(names["Bucket"])
            client.meta.events.register_first("choose-signer.s3.GetObject", _keep_version_4, "shardwriter-signer")
            return str(await client.generate_presigned_url("get_object", Params=names, ExpiresIn=valid_s))

        return self.wait(request, sign())

    def put(self, request: Request, local: str, path: str, exclusive: bool) -> None:
        self._write(partial(super().put, request, local, path), exclusive)

    def put_in_place(self, request: Request, data: bytes, path: str, exclusive: bool) -> None:
        self._write(partial(super().put_in_place, request, data, path), exclusive)

    def _write(self, put: Callable[[bool], None], exclusive: bool) -> None:
        """`put` is told whether to make the write conditional on the name being free, which not every store can."""
        conditional = exclusive and self._has_conditional_writes
        try:
            put(conditional)
        except OSError as error:
            status = http_status(error)
            if conditional and status == 412:  # s3fs knows this answer only in Amazon's wording
                raise FileExistsError(errno.EEXIST, "the name is taken") from error
            not_implemented = status == 501 or error.errno == errno.ENOSYS
            if not (conditional and not_implemented):
                raise
            self._has_conditional_writes = False
            put(False)

    def abort_uploads(self, request: Request, folder: str) -> None:
        """S3 keeps, and charges for, the parts of an upload that was killed."""
        bucket, _, prefix = (folder.rstrip("/") + "/").partition("/")
        # MinIO takes a prefix for a whole name, and without one it lists every upload.
        for upload in self._uploads(request, bucket, prefix) or self._uploads(request, bucket, ""):
            if upload["Key"].startswith(tuple(prefix + start for start in _OUR_LARGE_FILES)):
                names = {"Bucket": bucket, "Key": upload["Key"], "UploadId": upload["UploadId"]}
                with suppress(OSError):
                    self.call(request, "call_s3", "abort_multipart_upload", **names)

    def _uploads(self, request: Request, bucket: str, prefix: str) -> list[Info]:
        try:
            listing = self.call(request, "call_s3", "list_multipart_uploads", Bucket=bucket, Prefix=prefix)
        except OSError:  # not every policy allows this
            return []
        return list(listing.get("Uploads", ()))


def _keep_version_4(signature_version: object, **_: object) -> str | None:
    """Left alone, botocore signs a URL with version 2 in the older regions, which R2 and new buckets refuse."""
    return "s3v4-query" if signature_version in ("v4-query", "s3v4-query") else None
