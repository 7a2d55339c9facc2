"""Who is calling: an API key's name, share and rights. Nothing here holds its secret."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from octavo_core.errors import PermissionDenied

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
    admin: bool = False  # whether it may see other keys' requests, and change adapters
    reads_fleet: bool = False  # whether it may read the doctor, the trace and the dashboard
    rates: Rates = Rates()  # noqa: RUF009

    def priority_for(self, asked: int) -> int:
        return asked if self.best_priority is None else max(asked, self.best_priority)

    def overrules(self, asked: int) -> bool:
        """Whether a caller should be told. Priority 0 is what it gets without asking."""
        return asked not in (0, self.priority_for(asked))


# Every caller of a server that has no keys.
ANONYMOUS = Key(name="anonymous", tenant="", admin=True, reads_fleet=True)
# A caller that has shown no valid key.
NO_KEY = Key(name="no key", tenant="no key")


def check_may_change_adapters(key: Key, *, from_browser: bool = False) -> None:
    if not key.admin:
        raise PermissionDenied(
            f"Key {key.name} may not load or unload adapters: it needs `admin: true` in "
            "--api-keys-file."
        )
    # A page whose host name comes to resolve to 127.0.0.1 passes for this server's own. It cannot
    # know a key, though, nor keep its browser from sending Origin.
    if from_browser and key is ANONYMOUS:
        raise PermissionDenied(
            "A web page may load or unload adapters only with an admin's key (--api-keys-file)."
        )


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
