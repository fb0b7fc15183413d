"""Reading `shared.url`. It may hold a password, so no error quotes it."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import unquote

_SCHEMES = {"valkey": False, "redis": False, "valkeys": True, "rediss": True}  # whether each is TLS
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_CHECK_HOSTNAME = "ssl_check_hostname"
_SERVER = re.compile(r"(?:\[([0-9a-fA-F:.]{2,45})\]|([\w-]{1,63}(?:\.[\w-]{1,63})*\.?))(?::([0-9]{1,5}))?", re.ASCII)
_DEFAULT_PORT = 6379
_MAX_CHARACTERS = 16384

Seed = tuple[str, int]


class Tls(NamedTuple):
    """The files for a TLS connection."""

    ca_certs: str | None
    certfile: str | None
    keyfile: str | None
    check_hostname: bool


@dataclass(frozen=True, slots=True)
class Address:
    """A parsed `shared.url`."""

    seeds: tuple[Seed, ...]
    """One server, or some nodes of a cluster."""
    database: int
    tls: Tls | None
    username: str | None = field(repr=False)
    password: str | None = field(repr=False)

    def __str__(self) -> str:
        return ",".join(map(format_seed, self.seeds))


def format_seed(seed: Seed) -> str:
    host, port = seed
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def parse_url(url: str) -> Address:
    scheme, found, rest = url.strip().partition("://")
    if not found or scheme.lower() not in _SCHEMES or len(rest) > _MAX_CHARACTERS:
        raise ValueError("must look like valkey://host:6379. Use valkeys:// for TLS; redis:// and rediss:// work too")
    if re.search(r"\$\{\w+\}", rest):
        raise ValueError("has a ${VARIABLE}, which is not filled in here. Give the whole URL in KVTIER_SHARED_URL")
    # At the last @, so that a password with a slash or a question mark cannot pass for anything else.
    login, _, rest = rest.rpartition("@")
    if "?ssl_" in login:
        raise ValueError("has an @ among its options. Write it as %40")
    username, _, password = login.partition(":")
    if username and not password:
        raise ValueError("has a name before @ but no password. Write user:password@host, or :password@host")
    rest, _, query = rest.partition("?")
    servers, _, database = rest.partition("/")
    if not re.fullmatch("[0-9]{0,5}", database):
        raise ValueError("must end with the port, or with the number of a database, as in valkey://host:6379/2")
    if query and not _SCHEMES[scheme.lower()]:
        raise ValueError("has options, and those are for TLS. Start it with valkeys://")
    return Address(
        tuple(map(_seed, servers.split(","))),
        int(database or 0),
        _tls(query) if _SCHEMES[scheme.lower()] else None,
        unquote(username) or None,
        unquote(password) or None,
    )


def _seed(server: str) -> Seed:
    match = _SERVER.fullmatch(server.strip())
    if match is None or not 0 < (port := int(match[3] or _DEFAULT_PORT)) < 65536:
        raise ValueError("must name a host and a port from 1 to 65535, or several with commas between them")
    return match[1] or match[2], port


def _tls(query: str) -> Tls:
    pairs = (pair.partition("=") for pair in query.split("&") if pair)
    options = {name: unquote(value) for name, _, value in pairs}
    check = options.pop(_CHECK_HOSTNAME, "true").lower()
    if check not in ("true", "false") or any(n not in _TLS_FILES or not v or "\0" in v for n, v in options.items()):
        raise ValueError(f"takes only the options {', '.join(_TLS_FILES)} (paths) and {_CHECK_HOSTNAME}=false")
    ca_certs, certfile, keyfile = map(options.get, _TLS_FILES)
    return Tls(ca_certs, certfile, keyfile, check == "true")
