"""Who is calling: an API key's name, share and rights. Nothing here holds its secret."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

KEY_HEADERS = ("authorization", "x-api-key")  # the second is that of Anthropic's clients


class Rates(NamedTuple):
    """None is no limit."""

    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Key:
    name: str  # for labels and logs
    # The same on every router and after a reload. Tenants share no cache, and share out replicas.
    tenant: str
    weight: float = 1.0
    best_priority: int | None = None  # the lowest number that it may use; None allows any
    admin: bool = False  # whether it may see other keys' requests
    reads_fleet: bool = False  # whether it may read the doctor, the trace and the dashboard
    rates: Rates = Rates()  # noqa: RUF009


# Every caller of a server that has no keys.
ANONYMOUS = Key(name="anonymous", tenant="", admin=True, reads_fleet=True)
# A caller that has shown no valid key.
NO_KEY = Key(name="no key", tenant="no key")


def bearer_key(authorization: str) -> str | None:
    """The secret in the value of an Authorization header, if it has one."""
    scheme, _, secret = authorization.partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else None


def secret_in(header: Callable[[str], str | None]) -> str | None:
    """The secret in an HTTP request's headers, which servers decode as Latin-1."""
    authorization, plain = (
        (header(name) or "").encode("latin-1").decode(errors="replace") for name in KEY_HEADERS
    )
    return bearer_key(authorization) or plain


def digest_of(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="surrogatepass")).digest()
