"""The least that moves a rank's bytes to S3 and back: sockets on its memory, with no checksum."""

from __future__ import annotations

import http.client
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch.distributed as dist

from compare.libraries import Library
from compare.state import State


class PlainS3(Library):
    family = "plain"

    def __init__(self, client: Any, part_mib: int, streams: int) -> None:
        self.name = f"Plain, {streams} x {part_mib} MiB"
        self._client, self._part_bytes = client, part_mib << 20
        self._threads = ThreadPoolExecutor(streams)
        self._own = threading.local()

    @staticmethod
    def _object(path: Path) -> dict[str, str]:
        return {"Bucket": path.parts[1], "Key": "/".join([*path.parts[2:], str(dist.get_rank())])}

    def _send(self, method: str, url: str, **options: Any) -> http.client.HTTPResponse:
        parts = urlsplit(url)
        if not hasattr(self._own, "connection"):
            self._own.connection = http.client.HTTPConnection(parts.netloc)
        self._own.connection.request(method, f"{parts.path}?{parts.query}", **options)
        reply: http.client.HTTPResponse = self._own.connection.getresponse()
        if reply.status >= 300:
            raise OSError(reply.read())
        return reply

    def _for_each_part(self, state: State, work: Callable[[int, memoryview], Any]) -> list[Any]:
        memory, size = memoryview(state.memory), self._part_bytes
        starts = range(0, len(memory), size)
        return list(self._threads.map(lambda at: work(at, memory[at : at + size]), starts))

    def save(self, state: State, path: Path) -> None:
        upload = self._object(path)
        upload["UploadId"] = self._client.create_multipart_upload(**upload)["UploadId"]

        def put(start: int, part: memoryview) -> dict[str, Any]:
            number = {"PartNumber": start // self._part_bytes + 1}
            url = self._client.generate_presigned_url("upload_part", upload | number)
            reply = self._send("PUT", url, body=part)
            reply.read()
            return number | {"ETag": reply.headers["ETag"]}

        parts = {"Parts": self._for_each_part(state, put)}
        self._client.complete_multipart_upload(**upload, MultipartUpload=parts)

    def load(self, state: State, path: Path) -> None:
        url = self._client.generate_presigned_url("get_object", self._object(path))

        def get(start: int, part: memoryview) -> None:
            wanted = {"Range": f"bytes={start}-{start + len(part) - 1}"}
            reply = self._send("GET", url, headers=wanted)
            while part:
                part = part[reply.readinto(part) :]

        self._for_each_part(state, get)
