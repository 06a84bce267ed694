import subprocess
from pathlib import Path
from typing import NamedTuple

from tests.support.programs import program


class Identity(NamedTuple):
    certificate: Path
    key: Path


def issue(folder, name, authority=None):
    """A certificate for 127.0.0.1. Without an authority it is self-signed, and can be one."""
    made = Identity(folder / f"{name}.crt", folder / f"{name}.key")
    command = [program("openssl"), "req", "-x509", "-nodes"]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    command += ["-subj", f"/CN={name}", "-days", "2", "-out", made.certificate, "-keyout", made.key]
    if authority:
        command += ["-CA", authority.certificate, "-CAkey", authority.key]
        command += ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    subprocess.run(command, check=True, capture_output=True)
    return made
