"""Fixtures for tests under scripts/loopback. All requests pass through one proxy."""

import contextlib
import functools
import uuid

import pytest
import stores
from proxy import Proxy


class Folder:
    """A new prefix in the bucket, as AWS's own client sees it."""

    def __init__(self, client, bucket=stores.BUCKET):
        self.client, self.bucket, self.prefix = client, bucket, f"{uuid.uuid4().hex}/"

    def __truediv__(self, name):
        return f"s3://{self.bucket}/{self.prefix}{name}"

    def names(self, start=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=self.bucket, Prefix=self.prefix + start
        )
        keys = [item["Key"] for page in pages for item in page.get("Contents", [])]
        return [key.removeprefix(self.prefix) for key in keys if not key.endswith("/")]

    def uploads(self):
        found = self.client.list_multipart_uploads(Bucket=self.bucket).get("Uploads", [])
        return [item["Key"] for item in found if item["Key"].startswith(self.prefix)]

    def get(self, name):
        return self.client.get_object(Bucket=self.bucket, Key=self.prefix + name)["Body"].read()

    def put(self, name, contents):
        self.client.put_object(Bucket=self.bucket, Key=self.prefix + name, Body=contents)

    def remove(self, name):
        self.client.delete_object(Bucket=self.bucket, Key=self.prefix + name)

    def upload(self, local, name):
        for file in filter(lambda path: path.is_file(), local.rglob("*")):
            self.put(f"{name}/{file.relative_to(local)}", file.read_bytes())
        return self / name

    def download(self, name, local):
        for key in self.names(f"{name}/"):
            file = local / key.removeprefix(f"{name}/")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(self.get(key))
        return local


@pytest.fixture(scope="session")
def servers():
    with contextlib.ExitStack() as started:
        yield functools.cache(lambda name: started.enter_context(stores.running(name)))


@pytest.fixture(scope="session")
def proxy():
    stores.require_loopback()
    with Proxy(stores.PROXY_PORT, 0) as started:
        yield started


@pytest.fixture
def server():
    """A test that is for both servers takes this as a parameter."""
    return "minio"


@pytest.fixture
def folder(server, servers, proxy):
    proxy.reset(stores.PORTS[server])
    return Folder(servers(server))
