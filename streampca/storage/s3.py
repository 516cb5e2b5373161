"""Uploads that S3 itself refuses if another writer came first. s3fs can ask only for new keys."""

import errno
import os
from contextlib import suppress
from functools import partial
from typing import Any

from streampca.arrays import MIB
from streampca.storage.locations import Location

# One part is in memory at a time, and S3 takes at most so many.
_PART_BYTES, _MOST_PARTS = 32 * MIB, 10_000
_LOST_RACE = ("PreconditionFailed", "412", "ConditionalRequestConflict", "NoSuchKey")


def is_s3(location: Location) -> bool:
    return location.url.startswith(("s3://", "s3a://")) and not location.holder


def upload(path: str, location: Location, condition: dict[str, str]) -> str | None:
    """The new ETag, or None if the condition, `IfMatch` or `IfNoneMatch`, did not hold."""
    try:
        return _upload(path, location, condition)["ETag"]
    except OSError as error:
        code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
        if condition and code in _LOST_RACE:
            return None
        if condition and error.errno == errno.ENOSYS:  # Some imitations of S3 have no conditions.
            return upload(path, location, {})
        raise
    finally:
        location.filesystem.invalidate_cache(location.path)


def _upload(path: str, location: Location, condition: dict[str, str]) -> dict[str, Any]:
    import mimetypes

    files, size = location.filesystem, os.path.getsize(path)
    bucket, key, _ = files.split_path(location.path)
    call = partial(files.call_s3, Bucket=bucket, Key=key)
    kind = {"ContentType": known} if (known := mimetypes.guess_type(key)[0]) else {}
    with open(path, "rb") as file:
        if size <= _PART_BYTES:
            return call("put_object", Body=file.read(), **kind, **condition)
        call = partial(call, UploadId=call("create_multipart_upload", **kind)["UploadId"])
        try:
            bodies = iter(partial(file.read, max(_PART_BYTES, size // _MOST_PARTS + 1)), b"")
            parts = [
                {"PartNumber": at, "ETag": call("upload_part", PartNumber=at, Body=body)["ETag"]}
                for at, body in enumerate(bodies, 1)
            ]
            return call("complete_multipart_upload", MultipartUpload={"Parts": parts}, **condition)
        except BaseException:
            with suppress(OSError):
                call("abort_multipart_upload")
            raise
