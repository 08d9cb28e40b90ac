"""Credentials, endpoints, regions and TLS. Each tool is a new process with its own environment."""

import json
import os
import re
import ssl
import sys
import time

import pytest
import stores
from proxy import Proxy, error_reply
from tools import DATA, ROOT, convert, inspect, run

LLAMA = DATA / "hf-llama-tiny"
KEYS = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]


def environment(*without, **changes):
    kept = {name: value for name, value in os.environ.items() if name not in without}
    return kept | {name: str(value) for name, value in changes.items()}


def session_with(policy):
    """Temporary keys that may do only what `policy` allows."""
    keys = stores.client(stores.PORTS["minio"], "sts").assume_role(
        RoleArn="arn:aws:iam::0:role/trainer", RoleSessionName="test", Policy=json.dumps(policy)
    )["Credentials"]
    return environment(
        AWS_ACCESS_KEY_ID=keys["AccessKeyId"],
        AWS_SECRET_ACCESS_KEY=keys["SecretAccessKey"],
        AWS_SESSION_TOKEN=keys["SessionToken"],
    )


def policy_of_the_manual():
    text = re.search(r"```json\n(.*?)```", (ROOT / "docs/s3.md").read_text(), re.DOTALL)[1]
    return json.loads(text.replace("my-bucket", stores.BUCKET))


@pytest.mark.parametrize("server", stores.PORTS)
def test_a_wrong_key_or_bucket_is_named_without_a_retry_or_a_secret(folder, proxy):
    for changes, url, cause in [
        ({"AWS_ACCESS_KEY_ID": "nobody"}, folder / "a", "the access key is unknown"),
        ({"AWS_SECRET_ACCESS_KEY": "guessed"}, folder / "a", "the secret key is wrong"),
        ({}, "s3://no-such-bucket/a", "the bucket 'no-such-bucket' does not exist"),
    ]:
        for tool, arguments in [(convert, [LLAMA, url]), (inspect, ["list", url])]:
            shown = tool(*arguments, status=1, env=environment(**changes)).stderr
            assert cause in shown
            assert "made-up-secret" not in shown
            assert "guessed" not in shown
            assert len(proxy.take_log()) <= 4


def test_the_policy_of_the_manual_suffices_and_a_missing_permission_is_named(folder):
    allowed = session_with(policy_of_the_manual())
    for _ in range(2):
        assert "left" not in convert(LLAMA, folder / "a", "--overwrite", env=allowed).stderr
    assert len(folder.names("a/data")) == 1
    for action in ["s3:PutObject", "s3:ListBucket", "s3:GetObject"]:
        policy = policy_of_the_manual()
        policy["Statement"][0]["Action"].remove(action)
        denied = session_with(policy)
        shown = convert(folder / "a", folder / "b", status=1, env=denied).stderr
        assert re.search(f"access is denied, and this needs [^(]*{action}", shown)
        assert denied["AWS_SESSION_TOKEN"] not in shown
    assert folder.names("b/") == []


def test_bad_settings_are_refused_by_name(folder, proxy, tmp_path):
    for variables, cause in [
        (environment(*KEYS), "no AWS credentials were found"),
        (environment(AWS_PROFILE="typo"), "the AWS profile 'typo' is not in"),
        (environment(AWS_ENDPOINT_URL="127.0.0.1:9100"), "must be like https://HOST"),
        (environment(AWS_ENDPOINT_URL="http://me:word@127.0.0.1"), "must be like https://HOST"),
        (environment(AWS_MAX_ATTEMPTS="many"), "AWS_MAX_ATTEMPTS is 'many'"),
        (environment(AWS_CA_BUNDLE=tmp_path / "none"), "cannot read the certificates in"),
        (
            environment(AWS_ENDPOINT_URL="http://127.0.0.1:9", AWS_MAX_ATTEMPTS=2),
            "the request to http://127.0.0.1:9 failed (socket connection refused",
        ),
    ]:
        shown = inspect("list", folder / "a", status=1, env=variables).stderr
        assert cause in shown
        assert "word" not in shown
    assert proxy.log == []


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_profile_gives_the_keys_the_region_and_the_endpoint(folder, proxy, tmp_path, ending):
    config = "[profile lab]\nregion = eu-west-3\nservices = near\n\n[services near]\ns3 =\n"
    config += f"  endpoint_url = {os.environ['AWS_ENDPOINT_URL']}/\n"
    keys = "[lab]\n" + "".join(f"{name.lower()} = {os.environ[name]}\n" for name in KEYS)
    (tmp_path / "config").write_text(config, newline=ending)
    (tmp_path / "keys").write_text(keys, newline=ending)
    files = {
        "AWS_CONFIG_FILE": tmp_path / "config",
        "AWS_SHARED_CREDENTIALS_FILE": tmp_path / "keys",
    }
    convert(
        LLAMA, folder / "a", env=environment(*KEYS, "AWS_ENDPOINT_URL", AWS_PROFILE="lab", **files)
    )
    assert all("/eu-west-3/s3/" in request.headers["authorization"] for request in proxy.log)
    assert "a/manifest" in folder.names()


def test_credentials_that_expire_are_fetched_again_during_a_save(folder, proxy, tmp_path):
    """The source gives other keys each time, and says that they last for a second."""
    sessions = [session_with(policy_of_the_manual()) for _ in range(2)]
    names = {
        "AccessKeyId": KEYS[0],
        "SecretAccessKey": KEYS[1],
        "SessionToken": "AWS_SESSION_TOKEN",
    }
    keys = [{field: each[name] for field, name in names.items()} for each in sessions]
    (tmp_path / "source.py").write_text(
        "import json, os, time\n"
        f"keys = {keys}[os.path.exists('{tmp_path}/later')]\n"
        "end = time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime(time.time() + 1))\n"
        "print(json.dumps(keys | {'Version': 1, 'Expiration': end}))\n"
    )
    (tmp_path / "config").write_text(
        f"[default]\ncredential_process = {sys.executable} -S {tmp_path}/source.py\n"
    )

    def expire(request):
        if request.method == "PUT" and request.name.startswith("data-"):
            (tmp_path / "later").touch()
            time.sleep(1.5)

    proxy.rule = expire
    convert(LLAMA, folder / "a", env=environment(*KEYS, AWS_CONFIG_FILE=tmp_path / "config"))
    assert keys[0]["AccessKeyId"] in proxy.log[0].headers["authorization"]
    assert keys[1]["AccessKeyId"] in proxy.log[-1].headers["authorization"]


def test_a_bucket_in_another_region_is_found(folder, proxy):
    moved = error_reply(301, "PermanentRedirect", x_amz_bucket_region="ap-south-1")
    proxy.rule = lambda request: None if "ap-south-1" in request.headers["authorization"] else moved
    convert(LLAMA, folder / "a")
    assert 1 <= [request.status for request in proxy.log].count(301) <= 2


def test_tls_is_verified(folder, tmp_path):
    def certificate(name, host):
        key, file = tmp_path / f"{name}.key", tmp_path / f"{name}.pem"
        options = [
            "-x509",
            "-newkey",
            "ec",
            "-pkeyopt",
            "ec_paramgen_curve:P-256",
            "-nodes",
            "-subj",
            "/CN=test",
        ]
        names = f"subjectAltName={host}"
        run("openssl", "req", *options, "-addext", names, "-keyout", key, "-out", file)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(file, key)
        return file, context

    right, right_context = certificate("right", "IP:127.0.0.1")
    other, other_context = certificate("other", "DNS:other.invalid")
    secure = {"AWS_ENDPOINT_URL": "https://127.0.0.1:9443"}
    for context, trusted in [(right_context, {}), (other_context, {"AWS_CA_BUNDLE": other})]:
        with Proxy(9443, stores.PORTS["minio"], context) as server:
            shown = convert(LLAMA, folder / "a", status=1, env=environment(**secure, **trusted))
            assert "TLS with https://127.0.0.1:9443 failed" in shown.stderr
            assert server.log == []
    with Proxy(9443, stores.PORTS["minio"], right_context):
        convert(LLAMA, folder / "a", env=environment(**secure, AWS_CA_BUNDLE=right))
    inspect("diff", LLAMA, folder / "a")
