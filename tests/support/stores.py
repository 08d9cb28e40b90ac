"""Real S3 servers on the loopback device. scripts/setup.sh installs them."""

import contextlib
import os
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import botocore.config
import botocore.exceptions
import botocore.session

BUCKET = "bucket"
PORTS = {"minio": 9000, "seaweedfs": 9001}
PROXY_PORT = 9100


def require_loopback():
    names = {name for _, name in socket.if_nameindex()}
    if any(name.startswith(("e", "w")) and not name.startswith("erspan") for name in names) or (
        os.environ.get("AWS_ENDPOINT_URL") != f"http://127.0.0.1:{PROXY_PORT}"
    ):
        raise RuntimeError("run this under scripts/loopback")


def client(port, service="s3"):
    """AWS's own client, to look at a store independently."""
    config = botocore.config.Config(
        retries={"total_max_attempts": 1},
        signature_version="s3v4" if service == "s3" else None,
        request_checksum_calculation="when_required",
        max_pool_connections=32,
    )
    return botocore.session.get_session().create_client(
        service, "us-east-1", endpoint_url=f"http://127.0.0.1:{port}", config=config
    )


def _command(name, folder):
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    programs = cache / "shardkeep/stores/bin"
    if name == "minio":
        return [programs / "minio", "server", folder, "--address", f"127.0.0.1:{PORTS[name]}"]
    options = "-ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -volume.max=64"
    options += f" -master.volumeSizeLimitMB=256 -s3 -s3.port={PORTS[name]} -s3.port.iceberg=0"
    return [programs / "weed", "server", f"-dir={folder}", *options.split()]


@contextlib.contextmanager
def running(name, parent=None):
    """Yields a client of the server, which has an empty BUCKET."""
    require_loopback()
    variables = os.environ | {
        "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
    }
    with tempfile.TemporaryDirectory(dir=parent) as folder, tempfile.TemporaryFile() as log:
        options = {"env": variables | {"HOME": folder + "/.home"}, "stdout": log, "stderr": log}
        server = subprocess.Popen(_command(name, folder), **options)
        try:
            store, deadline = client(PORTS[name]), time.monotonic() + 120
            while not _is_ready(store):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{name} did not start: {log.read().decode()}")
                time.sleep(0.2)
            yield store
        finally:
            server.kill()
            server.wait()


def _is_ready(store):
    try:
        if not store.list_buckets()["Buckets"]:
            store.create_bucket(Bucket=BUCKET)
        store.put_object(Bucket=BUCKET, Key="ready", Body=b"ready")
        store.delete_object(Bucket=BUCKET, Key="ready")
    except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
        return False
    return True
