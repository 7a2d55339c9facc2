"""A self-signed certificate, which is also its own authority."""

import subprocess

from tests.support.programs import find_program


def write_certificate(folder, stem="tls"):
    """The paths of a certificate for loopback and for schedulers, and of its key."""
    cert, key = folder / f"{stem}.crt", folder / f"{stem}.key"
    names = "subjectAltName=IP:127.0.0.1,DNS:localhost,DNS:octavo-scheduler"
    command = [find_program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes"]
    command += ["-days", "1", "-subj", f"/CN={stem}", "-addext", names]
    subprocess.run([*command, "-out", cert, "-keyout", key], check=True, capture_output=True)
    return str(cert), str(key)
