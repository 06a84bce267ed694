"""Turns the database's URL and password settings into libpq's parameters, and never quotes a secret."""

import os
import re
import shlex
import subprocess
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from relay.config import DatabaseSettings, read_secret
from relay.errors import ConfigError, Unavailable, secrets

_URL_FORM = "postgresql://USER:PASSWORD@HOST:PORT/DATABASE"


def connection_parameters(settings: DatabaseSettings) -> dict[str, Any]:
    """libpq's parameters for these settings. It reads the secret files, and runs the password command, each time."""
    if settings.url:
        parameters = parse_url(settings.url.get_secret_value())
    elif settings.url_file:
        if re.search("postgres(ql)?:/", str(settings.url_file)):  # an unreadable file's name is quoted
            raise ConfigError(
                "database.url_file names a file, and this is a URL.",
                setting="database.url_file",
                fix="Set database.url instead.",
            )
        parameters = parse_url(read_secret(settings.url_file, "database.url_file"))
    else:
        raise ConfigError(
            "database.url is not set.", setting="database.url", fix=f"Set RELAY_DATABASE_URL to {_URL_FORM}."
        )
    for secret in (parameters.get("password"), parameters.get("sslpassword"), os.environ.get("PGPASSWORD")):
        secrets.remember(secret or "")
    if settings.password_file:
        parameters["password"] = read_secret(settings.password_file, "database.password_file")
    if settings.password_command:
        parameters["password"] = secrets.remember(_password_from(settings.password_command), short_lived=True)
    return parameters


def parse_url(url: str) -> dict[str, Any]:
    """Parses a database URL. Its error never quotes the URL: in a malformed one, any part may be the password."""
    refusal = ConfigError(
        "database.url is not a PostgreSQL URL.",
        setting="database.url",
        fix=f"Write {_URL_FORM}, with special characters in the password percent-encoded (@ is %40, / "
        "is %2F, % is %25).",
    )
    try:
        parameters: dict[str, Any] = conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):
        raise refusal from None
    if uri := re.match(r"postgres(?:ql)?://(?:[^@/:]*:?([^@/]*)@)?([^?]*)", url):
        secrets.remember(uri[1] or "")  # as it was typed, which may be encoded in any way
    # libpq takes what follows a password's bare @ or / for the host, the port or the database.
    ports = parameters.get("port", "").split(",")
    if (
        (uri and "@" in uri[2])
        or not all(re.fullmatch(r"[0-9]{0,5}", port) and int(port or 0) < 65536 for port in ports)
        or ";" in parameters.get("host", "")  # host=db;password=..., as other drivers write it
    ):
        raise refusal
    return parameters


def _password_from(command: str) -> str:
    """Runs the password command. Errors quote neither it nor its output, as both may hold secrets."""
    setting = "database.password_command"
    try:
        arguments = shlex.split(command) or [""]
        done = subprocess.run(
            arguments, stdin=subprocess.DEVNULL, capture_output=True, timeout=20, check=False
        )
        password = done.stdout.decode().strip()
    except OSError as error:
        raise ConfigError(
            f"{setting} cannot be run: {error.strerror}.",
            setting=setting,
            fix="Name a program; no shell is used.",
        ) from None
    except UnicodeError:
        raise ConfigError(f"{setting} must print the password as UTF-8 text.", setting=setting) from None
    except ValueError as error:
        raise ConfigError(f"{setting} cannot be split into words: {error}.", setting=setting) from None
    except subprocess.TimeoutExpired:
        raise Unavailable(f"{setting} gave no answer in 20 s") from None
    if done.returncode:
        raise Unavailable(f"{setting} exited with {done.returncode}. Run it to see why.")
    if not password:
        raise Unavailable(f"{setting} printed nothing. It must print the password on stdout.")
    return password
