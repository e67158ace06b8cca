"""The HTTP port's TLS, which the launcher uses for its first answers and the router from then on."""

import contextlib
import logging
import ssl
import stat
from pathlib import Path
from typing import Any, NoReturn

from tokenloom_proto.errors import StartupError
from tokenloom_router.settings import TlsSettings

log = logging.getLogger(__name__)

MISMATCHES = ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED")  # OpenSSL's reasons
BAD_DATES = {9: "is not valid yet", 10: "has expired"}  # by OpenSSL's codes


def server_context(settings: TlsSettings) -> ssl.SSLContext | None:
    """Gives None for plain HTTP. Raises `StartupError` if the flags or their files cannot be used."""
    if not settings.ssl_certfile:
        for name, field in TlsSettings.model_fields.items():
            if getattr(settings, name) != field.default:
                raise StartupError(f"--{name.replace('_', '-')} needs --ssl-certfile, which turns HTTPS on")
        return None
    if settings.ssl_cert_reqs and not settings.ssl_ca_certs:
        raise StartupError("--ssl-cert-reqs needs --ssl-ca-certs, the authorities that sign clients' certificates")
    return _RefreshingContext(settings) if settings.enable_ssl_refresh else _load(settings)


def tls_warnings(settings: TlsSettings, context: ssl.SSLContext | None) -> list[str]:
    """Lists what is probably a mistake but stops no start, given the context that `server_context` has made."""
    if not context:
        return []
    warnings = _date_warnings(settings, context)
    if settings.ssl_ca_certs and not settings.ssl_cert_reqs:
        warnings.append("Clients' certificates are not checked: --ssl-ca-certs needs --ssl-cert-reqs 2 for that")
    return warnings


def _date_warnings(settings: TlsSettings, context: ssl.SSLContext) -> list[str]:
    """The `ssl` module reads dates only in a handshake, so this begins one in memory."""
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.check_hostname = False
    trusting.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    to_server = ssl.MemoryBIO()
    to_client = ssl.MemoryBIO()
    client = trusting.wrap_bio(to_client, to_server)
    server = context.wrap_bio(to_server, to_client, server_side=True)
    try:
        trusting.load_verify_locations(settings.ssl_certfile)
        for side in (client, server, client):
            with contextlib.suppress(ssl.SSLWantReadError):
                side.do_handshake()
    except OSError as error:
        if problem := BAD_DATES.get(getattr(error, "verify_code", 0)):
            return [f"A certificate in --ssl-certfile {settings.ssl_certfile} {problem}, so clients will refuse it"]
    return []


class _RefreshingContext(ssl.SSLContext):
    """Hands each new connection to a context that was made from the files as they now are.

    Loading them into one context again would not do: it cannot forget an authority, and a failed load spoils it.
    """

    def __new__(cls, settings: TlsSettings) -> "_RefreshingContext":
        return super().__new__(cls, ssl.PROTOCOL_TLS_SERVER)

    def __init__(self, settings: TlsSettings) -> None:
        self._settings = settings
        self._versions = self._file_versions()  # first, so that a change during the load is noticed
        self._context = _load(settings)

    def wrap_bio(self, *arguments: Any, **keywords: Any) -> ssl.SSLObject:
        return self._current().wrap_bio(*arguments, **keywords)

    def wrap_socket(self, *arguments: Any, **keywords: Any) -> ssl.SSLSocket:
        return self._current().wrap_socket(*arguments, **keywords)

    def _current(self) -> ssl.SSLContext:
        versions = self._file_versions()
        if versions != self._versions:
            self._versions = versions
            try:
                self._context = _load(self._settings)
                log.info("The files for HTTPS have changed, and new connections use them")
                for warning in _date_warnings(self._settings, self._context):
                    log.warning(warning)
            except StartupError as error:  # as when a certificate has been renewed, and its key not yet
                log.warning(f"Keeping the earlier certificates for HTTPS: {error}")
        return self._context

    def _file_versions(self) -> list[tuple[int, ...]]:
        return [_version(path) for path in _files(self._settings).values()]


def _files(settings: TlsSettings) -> dict[str, Path]:
    """Gives the files that are named, by their flags."""
    paths = {
        "--ssl-certfile": settings.ssl_certfile,
        "--ssl-keyfile": settings.ssl_keyfile,
        "--ssl-ca-certs": settings.ssl_ca_certs,
    }
    return {flag: path for flag, path in paths.items() if path}


def _version(path: Path) -> tuple[int, ...]:
    """Links are followed, since Kubernetes and certbot renew a file by pointing one elsewhere."""
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_ctime_ns


def _load(settings: TlsSettings) -> ssl.SSLContext:
    assert settings.ssl_certfile
    for flag, path in _files(settings).items():
        with contextlib.suppress(OSError):  # loading the file reports that
            if not stat.S_ISREG(path.stat().st_mode):
                raise StartupError(f"{flag} {path} must be a plain file, since it is read more than once")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)  # TLS 1.2 and later
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.set_alpn_protocols(["http/1.1"])
    _load_identity(context, settings.ssl_certfile, settings.ssl_keyfile, settings.ssl_keyfile_password)
    context.verify_mode = ssl.VerifyMode(settings.ssl_cert_reqs)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # an intermediate authority is trusted without its root
    if settings.ssl_ca_certs:
        _load_certificates(context, "--ssl-ca-certs", settings.ssl_ca_certs)
    if settings.ssl_ciphers:
        try:
            context.set_ciphers(settings.ssl_ciphers)
        except ssl.SSLError:
            raise StartupError(
                f"--ssl-ciphers is {settings.ssl_ciphers!r}, which selects no cipher of TLS 1.2. "
                "`openssl ciphers -s -tls1_2` lists them"
            ) from None
    return context


def _load_identity(context: ssl.SSLContext, certificate: Path, key: Path | None, password: str | None) -> None:
    """Loads the server's own certificate and key. OpenSSL's errors name neither file, so ours work out which."""
    key_name = f"--ssl-keyfile {key}" if key else f"--ssl-certfile {certificate}"
    is_encrypted = False

    def give_password() -> str:  # without this, OpenSSL would wait for one at the terminal
        nonlocal is_encrypted
        is_encrypted = True
        if not password:
            raise StartupError(f"{key_name} has an encrypted key, which needs --ssl-keyfile-password")
        return password

    def explain(error: OSError | ValueError) -> NoReturn:
        _load_certificates(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), "--ssl-certfile", certificate)
        if not isinstance(error, ssl.SSLError):
            raise StartupError(f"Cannot read {key_name}: {getattr(error, 'strerror', error)}")
        if error.reason in MISMATCHES:
            raise StartupError(f"The key in {key_name} does not belong to the first certificate in {certificate}")
        if error.reason and error.reason.endswith(("TOO_SMALL", "TOO_WEAK")):
            raise StartupError(f"--ssl-certfile {certificate} is too weak for OpenSSL: {error.reason}")
        if is_encrypted:
            raise StartupError(f"--ssl-keyfile-password does not open the key in {key_name}")
        raise StartupError(f"{key_name} has no private key in PEM{'' if key else ', so give --ssl-keyfile too'}")

    try:
        context.load_cert_chain(certificate, key, give_password)
    except (OSError, ValueError) as error:
        explain(error)


def _load_certificates(context: ssl.SSLContext, flag: str, path: Path) -> None:
    try:
        context.load_verify_locations(path)
    except ssl.SSLError:
        raise StartupError(f"{flag} {path} has no certificate in PEM, or a damaged one") from None
    except OSError as error:
        raise StartupError(f"Cannot read {flag} {path}: {error.strerror}") from None
