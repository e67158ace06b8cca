"""Certificates for tests of TLS, made by the `openssl` command."""

import ssl
import subprocess


def make_certificate(folder, name, signer=None, password=None):
    """Writes NAME.pem, for 127.0.0.1, and NAME.key. Without a signer it signs itself, and may sign others."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -addext subjectAltName=IP:127.0.0.1"
    command += f" -subj /CN={name} -out {name}.pem -keyout {name}.key"
    command += f" -passout pass:{password}" if password else " -nodes"
    if signer:
        command += f" -CA {signer}.pem -CAkey {signer}.key -addext basicConstraints=critical,CA:FALSE"
    else:
        command += " -addext keyUsage=keyCertSign,digitalSignature"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)


def client_context(folder, trusted="ca", identity="client"):
    context = ssl.create_default_context(cafile=folder / f"{trusted}.pem")
    if identity:
        context.load_cert_chain(folder / f"{identity}.pem", folder / f"{identity}.key")
    return context
