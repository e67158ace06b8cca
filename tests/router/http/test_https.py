"""HTTPS, from the files' checks to real clients on a server that asks for their certificates."""

import argparse
import contextlib
import shutil
import socket
import ssl
import subprocess

import httpx
import openai
import pytest

from tests.support import manual
from tests.support.certificates import client_context, make_certificate, make_expired
from tests.support.server import Server, failure, wait_for
from tokenloom_launcher.commands import remote
from tokenloom_launcher.processes.startup_server import StartupServer
from tokenloom_proto.errors import StartupError, TokenloomError
from tokenloom_router.settings import TlsSettings
from tokenloom_router.tls import server_context, tls_warnings

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")

CIPHER = "ECDHE-RSA-AES128-GCM-SHA256"
PASSWORD = "sesame"
EXAMPLES = [each for each in manual.RUNNABLE if each.page == "https.md" and "--root-path" not in each.code]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    for name in ("ca", "stranger"):
        make_certificate(folder, name)
    for name in ("server", "client"):
        make_certificate(folder, name, signer="ca")
    make_certificate(folder, "locked", signer="ca", password=PASSWORD)
    make_certificate(folder, "branch", signer="ca", may_sign=True)
    make_certificate(folder, "leaf", signer="branch")
    make_expired(folder, "expired", "stranger")
    chain = [(folder / name).read_text() for name in ("leaf.pem", "branch.pem", "leaf.key")]
    (folder / "chain.pem").write_text("".join(chain), newline="\r\n")
    (folder / "both.pem").write_text((folder / "server.key").read_text() + (folder / "server.pem").read_text())
    (folder / "cut.pem").write_text((folder / "server.pem").read_text()[:200])
    (folder / "empty.pem").touch()
    subprocess.run(["openssl", "genpkey", "-algorithm", "ed25519", "-out", folder / "other_kind.key"], check=True)
    return folder


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    """The folder of the files that the manual's examples make, with the server's key encrypted."""
    folder = tmp_path_factory.mktemp("live")
    commands = [example.preparation for example in EXAMPLES]
    commands += [f"openssl pkey -in key.pem -aes128 -passout pass:{PASSWORD} -out locked.pem", "mv locked.pem key.pem"]
    subprocess.run(["bash", "-ec", "\n".join(commands)], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture
def ada(live):
    return client_context(live, trusted="cert", identity="ada")


@pytest.fixture(scope="module")
def secure(tiny_chat, live):
    """One server for all the examples. It has all their flags, but also admits a client that has no certificate."""
    flags = [word for example in EXAMPLES for _, words in example.starts for word in words]
    flags += ["--ssl-cert-reqs=1", f"--ssl-ciphers={CIPHER}", "--enable-ssl-refresh"]
    flags += ["--upload-timeout=3", "--root-path=/api", "--max-reply-tokens=100"]
    with Server(tiny_chat, *flags, cwd=live, env={"TOKENLOOM_SSL_KEYFILE_PASSWORD": PASSWORD}) as running:
        yield running
    assert running.process.returncode == 0
    assert "ERROR" not in running.log and PASSWORD not in running.log


def get(url, context):
    return httpx.get(url, verify=context, trust_env=False, timeout=60)


def connect(url, context=None):
    address = httpx.URL(url)
    connection = socket.create_connection((address.host, address.port), timeout=60)
    return context.wrap_socket(connection, server_hostname=address.host) if context else connection


def settings_of(**given):
    return TlsSettings(**{f"ssl_{name}": value for name, value in given.items()})


def context_of(folder, **given):
    with contextlib.chdir(folder):
        return server_context(settings_of(**given))


@contextlib.contextmanager
def starting(folder, **given):
    """Gives the URL of a server that is still starting, which has the router's TLS and costs no process."""
    listener = socket.create_server(("127.0.0.1", 0))
    with contextlib.closing(StartupServer(listener, context_of(folder, **given))):
        yield f"https://127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"keyfile": "server.key"}, "--ssl-keyfile needs --ssl-certfile"),
        ({"cert_reqs": 2}, "--ssl-cert-reqs needs --ssl-certfile"),
        ({"certfile": "none.pem"}, "Cannot read --ssl-certfile none.pem: No such file"),
        ({"certfile": "~/none.pem"}, "Cannot read --ssl-certfile /.*none.pem: No such file"),
        ({"certfile": "server.pem", "keyfile": "."}, "--ssl-keyfile . must be a plain file"),
        ({"certfile": "server.pem", "keyfile": "none.key"}, "Cannot read --ssl-keyfile none.key: No such file"),
        ({"certfile": "both.pem", "ca_certs": "none.pem"}, "Cannot read --ssl-ca-certs none.pem: No such file"),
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


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"certfile": "chain.pem", "ca_certs": "ca.pem", "cert_reqs": 2}, []),
        ({"certfile": "expired.pem", "keyfile": "stranger.key"}, ["expired.pem has expired"]),
        ({"certfile": "both.pem", "ca_certs": "ca.pem"}, ["are not checked"]),
    ],
)
def test_what_is_probably_a_mistake_gets_a_warning(files, given, words):
    with contextlib.chdir(files):
        warnings = tls_warnings(settings_of(**given), context_of(files, **given))
    assert all(word in warning for word, warning in zip(words, warnings, strict=True))


def test_a_mistake_stops_the_start_before_the_model_is_looked_for(files):
    line = failure(files / "no-model", "--ssl-certfile", files / "server.pem", "--ssl-keyfile", files / "client.key")
    assert "does not belong to" in line


def test_the_first_probes_are_answered_beside_a_stalled_handshake(files):
    with starting(files, certfile="both.pem", ca_certs="ca.pem", cert_reqs=1) as url, connect(url):
        assert get(f"{url}/livez", client_context(files)).status_code == 200
        assert get(f"{url}/readyz", client_context(files, identity=None)).status_code == 503
        with pytest.raises(httpx.TransportError):
            get(f"{url}/livez", client_context(files, identity="stranger"))


@pytest.mark.parametrize("trusted", ["ca", "branch"])
def test_a_chain_is_served_and_an_intermediate_authority_is_enough_on_both_sides(files, trusted):
    flags = {"cacert": files / f"{trusted}.pem", "cert": files / "leaf.pem", "cert_key": files / "leaf.key"}
    context = remote.client_context(argparse.Namespace(**flags, insecure=False))
    with starting(files, certfile="chain.pem", ca_certs="branch.pem", cert_reqs=2) as url:
        assert get(f"{url}/livez", context).status_code == 200
        with pytest.raises(httpx.TransportError):  # the root has signed this one, but is not itself trusted
            get(f"{url}/livez", client_context(files))


@pytest.mark.parametrize("example", EXAMPLES, ids=str)
def test_an_example_of_the_manual_runs(secure, live, example):
    assert example.run(secure.url.removeprefix("https://"), live)


def test_openais_client_gets_the_same_stream_and_whole_reply(secure, ada):
    http = openai.DefaultHttpxClient(verify=ada, trust_env=False)
    with openai.OpenAI(base_url=f"{secure.url}/v1", api_key="none", http_client=http) as client:
        asked = {"model": client.models.list().data[0].id, "prompt": "Hi", "max_tokens": 20, "temperature": 0}
        streamed = "".join(chunk.choices[0].text for chunk in client.completions.create(**asked, stream=True))
        assert streamed and streamed == client.completions.create(**asked).choices[0].text
    assert f"curl --insecure {secure.url}/generate" in secure.log


def test_a_client_without_a_good_certificate_is_told_what_to_try(files):
    with (
        starting(files, certfile="both.pem", ca_certs="ca.pem", cert_reqs=2) as strict,
        starting(files, certfile="expired.pem", keyfile="stranger.key") as expired,
    ):
        for url, context, advice in [
            (strict, client_context(files, identity=None), "may need a --cert"),
            (strict, client_context(files, identity="stranger"), "may need a --cert"),
            (strict, client_context(files, trusted="stranger"), "is not trusted.*--cacert"),
            (strict.removeprefix("https://"), None, "write https://"),
            (expired, client_context(files, trusted="expired"), "has expired. Renew it"),
        ]:
            with pytest.raises(TokenloomError, match=advice):
                remote.Remote(url, None, None, context)


def test_tls_1_2_has_only_the_chosen_ciphers(secure, ada):
    ada.maximum_version = ssl.TLSVersion.TLSv1_2
    with connect(secure.url, ada) as connection:
        assert connection.cipher()[0] == CIPHER


def test_a_stalled_handshake_and_a_stalled_request_are_cut(secure, ada):
    with connect(secure.url) as silent, connect(secure.url, ada) as stalled:
        silent.settimeout(30)  # which is less than asyncio's own limit
        stalled.sendall(b"POST /generate HTTP/1.1\r\n")
        with contextlib.suppress(ConnectionResetError):
            assert silent.recv(100) == b""
        assert stalled.recv(100).startswith(b"HTTP/1.1 408")


def test_a_client_that_leaves_frees_its_sequence(secure, ada):
    body = {"prompt": "Hi", "max_tokens": 100, "ignore_eos": True, "stream": True, "n": 500}
    with httpx.Client(base_url=secure.url, verify=ada, trust_env=False, timeout=60) as http:
        with http.stream("POST", "/v1/completions", json=body) as reply:
            assert next(reply.iter_lines()).startswith("data: ")
        wait_for(lambda: "client_left" in secure.log)
        wait_for(lambda: http.get("/info").json()["load"]["open_sequences"] == 0)


def test_a_prefix_that_our_own_routes_begin_with_hides_none(secure, ada):
    for path in ("/api/tags", "/api/api/tags", "/api/v1/models", "/v1/models", "/api/playground", "/api/metrics"):
        assert get(secure.url + path, ada).status_code == 200
    assert get(f"{secure.url}/api/openapi.json", ada).json()["servers"] == [{"url": "/api"}]
    for path in ("/docs/?a=b", "/api/docs/?a=b"):
        assert get(secure.url + path, ada).headers["location"] == "/api/docs?a=b"


def test_renewed_files_are_used_once_they_fit_together(secure, files, live, tmp_path):
    def served_name(identity=None):
        context = client_context(files, identity=identity)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        with connect(secure.url, context) as connection:
            connection.sendall(b"GET /livez HTTP/1.1\r\n\r\n")
            if not connection.recv(100):
                raise ConnectionError
            return names.get(ssl.DER_cert_to_PEM_cert(connection.getpeercert(binary_form=True)))

    def put(source, name):
        (live / "new").symlink_to(source)
        (live / "new").replace(live / name)

    originals = shutil.copytree(live, tmp_path / "originals")
    names = {path.read_text(): path.stem for path in (live / "cert.pem", files / "server.pem", files / "expired.pem")}
    try:
        (live / "cert.pem").unlink()
        assert served_name() == "cert"
        put(files / "server.pem", "cert.pem")
        assert served_name() == "cert"
        wait_for(lambda: "Keeping the earlier certificates for HTTPS: The key in" in secure.log)
        put(files / "server.key", "key.pem")
        assert served_name() == "server"

        put(files / "ca.pem", "ada.pem")
        assert served_name("client") == "server"
        put(files / "stranger.pem", "ada.pem")
        with pytest.raises(OSError):
            served_name("client")

        put(files / "expired.pem", "cert.pem")
        put(files / "stranger.key", "key.pem")
        assert served_name() == "expired"
        wait_for(lambda: "cert.pem has expired" in secure.log)
    finally:
        for name in ("cert.pem", "key.pem", "ada.pem"):
            put(originals / name, name)
