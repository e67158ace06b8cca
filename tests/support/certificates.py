"""Certificates for tests of TLS, made by the `openssl` command."""

import re
import ssl
import subprocess


def make_certificate(folder, name, signer=None, password=None, may_sign=False):
    """Writes NAME.pem, for 127.0.0.1, and NAME.key. Without a signer it signs itself, and may sign others."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -addext subjectAltName=IP:127.0.0.1"
    command += f" -subj /CN={name} -out {name}.pem -keyout {name}.key"
    command += f" -passout pass:{password}" if password else " -nodes"
    if signer:
        command += f" -CA {signer}.pem -CAkey {signer}.key"
    if signer and not may_sign:
        command += " -addext basicConstraints=critical,CA:FALSE"
    else:
        command += " -addext keyUsage=keyCertSign,digitalSignature"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)


def make_expired(folder, name, original):
    """Writes NAME.pem, a copy with dates in 2020. ORIGINAL must sign itself, since that signature is never checked."""
    certificate = ssl.PEM_cert_to_DER_cert((folder / f"{original}.pem").read_text())
    backdated = re.sub(rb"\d{12}Z", b"200101000000Z", certificate)
    (folder / f"{name}.pem").write_text(ssl.DER_cert_to_PEM_cert(backdated))


def client_context(folder, trusted="ca", identity="client"):
    context = ssl.create_default_context(cafile=folder / f"{trusted}.pem")
    if identity:
        context.load_cert_chain(folder / f"{identity}.pem", folder / f"{identity}.key")
    return context
