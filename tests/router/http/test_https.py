"""HTTPS, from the files' checks to real clients on a server that asks for their certificates."""

import contextlib
import shutil
import socket
import ssl
import subprocess

import httpx
import openai
import pytest

from tests.support.certificates import client_context, make_certificate
from tests.support.server import Server, failure, wait_for
from tokenloom_launcher.commands.remote import Remote
from tokenloom_launcher.processes.startup_server import StartupServer
from tokenloom_proto.errors import StartupError, TokenloomError
from tokenloom_router.settings import TlsSettings
from tokenloom_router.tls import server_context

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")

CIPHER = "ECDHE-ECDSA-AES128-GCM-SHA256"
PASSWORD = "sesame"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    for name in ("ca", "stranger"):
        make_certificate(folder, name)
    for name in ("server", "client"):
        make_certificate(folder, name, signer="ca")
    make_certificate(folder, "locked", signer="ca", password=PASSWORD)
    (folder / "both.pem").write_text((folder / "server.key").read_text() + (folder / "server.pem").read_text())
    (folder / "cut.pem").write_text((folder / "server.pem").read_text()[:200])
    (folder / "empty.pem").touch()
    subprocess.run(["openssl", "genpkey", "-algorithm", "ed25519", "-out", folder / "other_kind.key"], check=True)
    return folder


@pytest.fixture(scope="module")
def live(files, tmp_path_factory):
    """The folder of the files that the server uses."""
    return shutil.copytree(files, tmp_path_factory.mktemp("live"), dirs_exist_ok=True)


@pytest.fixture(scope="module")
def secure(tiny_chat, live):
    flags = "--ssl-certfile locked.pem --ssl-keyfile locked.key --ssl-ca-certs ca.pem --ssl-cert-reqs 2"
    flags += f" --ssl-ciphers {CIPHER} --enable-ssl-refresh --upload-timeout 3 --root-path /api"
    with Server(tiny_chat, *flags.split(), cwd=live, env={"TOKENLOOM_SSL_KEYFILE_PASSWORD": PASSWORD}) as running:
        yield running
    assert running.process.returncode == 0
    assert "ERROR" not in running.log and PASSWORD not in running.log


def get(url, context):
    return httpx.get(url, verify=context, trust_env=False, timeout=60)


def connect(url, context=None):
    address = httpx.URL(url)
    connection = socket.create_connection((address.host, address.port), timeout=60)
    return context.wrap_socket(connection, server_hostname=address.host) if context else connection


def context_of(folder, **given):
    with contextlib.chdir(folder):
        return server_context(TlsSettings(**{f"ssl_{name}": value for name, value in given.items()}))


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"keyfile": "server.key"}, "--ssl-keyfile needs --ssl-certfile"),
        ({"cert_reqs": 2}, "--ssl-cert-reqs needs --ssl-certfile"),
        ({"certfile": "server.pem"}, "server.pem has no private key in PEM, so give --ssl-keyfile"),
        ({"certfile": "server.key", "keyfile": "server.pem"}, "--ssl-certfile server.key has no certificate"),
        ({"certfile": "cut.pem", "keyfile": "server.key"}, "--ssl-certfile cut.pem has no certificate"),
        ({"certfile": "server.pem", "keyfile": "empty.pem"}, "--ssl-keyfile empty.pem has no private key"),
        ({"certfile": "server.pem", "keyfile": "client.key"}, "client.key does not belong to"),
        ({"certfile": "server.pem", "keyfile": "other_kind.key"}, "other_kind.key does not belong to"),
        ({"certfile": "locked.pem", "keyfile": "locked.key"}, "needs --ssl-keyfile-password"),
        ({"certfile": "locked.pem", "keyfile": "locked.key", "keyfile_password": "no"}, "does not open the key"),
        ({"certfile": "both.pem", "cert_reqs": 1}, "--ssl-cert-reqs needs --ssl-ca-certs"),
        ({"certfile": "both.pem", "ca_certs": "empty.pem"}, "--ssl-ca-certs empty.pem has no certificate"),
        ({"certfile": "both.pem", "ciphers": "ROT13"}, "selects no cipher"),
    ],
)
def test_a_mistake_is_named(files, given, words):
    with pytest.raises(StartupError, match=words):
        context_of(files, **given)


def test_a_mistake_stops_the_start_before_the_model_is_looked_for(files):
    line = failure(files / "no-model", "--ssl-certfile", files / "server.pem", "--ssl-keyfile", files / "client.key")
    assert "does not belong to" in line


def test_the_first_probes_are_answered_beside_a_stalled_handshake(files):
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"https://127.0.0.1:{listener.getsockname()[1]}"
    tls = context_of(files, certfile="both.pem", ca_certs="ca.pem", cert_reqs=1)
    with contextlib.closing(StartupServer(listener, tls)), connect(url):
        assert get(f"{url}/livez", client_context(files)).status_code == 200
        assert get(f"{url}/readyz", client_context(files, identity=None)).status_code == 503
        with pytest.raises(httpx.TransportError):
            get(f"{url}/livez", client_context(files, identity="stranger"))


def test_openais_client_gets_the_same_stream_and_whole_reply(secure, files):
    http = openai.DefaultHttpxClient(verify=client_context(files), trust_env=False)
    with openai.OpenAI(base_url=f"{secure.url}/v1", api_key="none", http_client=http) as client:
        asked = {"model": client.models.list().data[0].id, "prompt": "Hi", "max_tokens": 20, "temperature": 0}
        streamed = "".join(chunk.choices[0].text for chunk in client.completions.create(**asked, stream=True))
        assert streamed and streamed == client.completions.create(**asked).choices[0].text
    assert f"curl --insecure --cert CLIENT.pem --key CLIENT.key {secure.url}/generate" in secure.log


def test_a_client_without_a_good_certificate_is_told_what_to_try(secure, files):
    for url, context, advice in [
        (secure.url, client_context(files, identity=None), "may need a --cert"),
        (secure.url, client_context(files, identity="stranger"), "may need a --cert"),
        (secure.url, client_context(files, trusted="stranger"), "is not trusted.*--cacert"),
        (secure.url.removeprefix("https://"), None, "write https://"),
    ]:
        with pytest.raises(TokenloomError, match=advice):
            Remote(url, None, None, context)


def test_tls_1_2_has_only_the_chosen_ciphers(secure, files):
    context = client_context(files)
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    with connect(secure.url, context) as connection:
        assert connection.cipher()[0] == CIPHER


def test_a_stalled_handshake_and_a_stalled_request_are_cut(secure, files):
    with connect(secure.url) as silent, connect(secure.url, client_context(files)) as stalled:
        silent.settimeout(30)  # which is less than asyncio's own limit
        stalled.sendall(b"POST /generate HTTP/1.1\r\n")
        with contextlib.suppress(ConnectionResetError):
            assert silent.recv(100) == b""
        assert stalled.recv(100).startswith(b"HTTP/1.1 408")


def test_a_client_that_leaves_frees_its_sequence(secure, files):
    body = {"prompt": "Hi", "max_tokens": 1000, "ignore_eos": True, "stream": True, "n": 8}
    with httpx.Client(base_url=secure.url, verify=client_context(files), trust_env=False, timeout=60) as http:
        with http.stream("POST", "/v1/completions", json=body) as reply:
            assert next(reply.iter_lines()).startswith("data: ")
        wait_for(lambda: http.get("/info").json()["load"]["open_sequences"] == 0)


def test_a_prefix_that_our_own_routes_begin_with_hides_none(secure, files):
    context = client_context(files)
    for path in ("/api/tags", "/api/api/tags", "/api/v1/models", "/v1/models", "/api/playground", "/api/metrics"):
        assert get(secure.url + path, context).status_code == 200
    assert get(f"{secure.url}/api/openapi.json", context).json()["servers"] == [{"url": "/api"}]
    for path in ("/docs/?a=b", "/api/docs/?a=b"):
        assert get(secure.url + path, context).headers["location"] == "/api/docs?a=b"


def test_renewed_files_are_used_once_they_fit_together(secure, files, live):
    def served_name(identity="client"):
        with connect(secure.url, client_context(files, identity=identity)) as connection:
            connection.sendall(b"GET /livez HTTP/1.1\r\n\r\n")
            if not connection.recv(100):
                raise ConnectionError
            return connection.getpeercert()["subject"][0][0][1]

    def put(source, name):
        (live / name).unlink()
        (live / name).symlink_to(files / source)

    put("server.pem", "locked.pem")
    assert served_name() == "locked"
    assert "Keeping the earlier certificates" in secure.log
    put("server.key", "locked.key")
    assert served_name() == "server"

    put("stranger.pem", "ca.pem")
    try:
        assert served_name("stranger") == "server"
        with pytest.raises(OSError):
            served_name("client")
    finally:
        put("ca.pem", "ca.pem")
