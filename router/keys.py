"""API keys. Each stands for a tenant, and tenants share no cached prefix."""

import hashlib
import hmac
from collections.abc import Sequence

from octavo_core.errors import Unauthenticated


def bearer_key(authorization: str) -> str | None:
    """The key in the value of an Authorization header, if it has one."""
    scheme, _, key = authorization.partition(" ")
    return key.strip() if scheme.lower() == "bearer" else None


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()


class Keyring:
    def __init__(self, keys: Sequence[str]) -> None:
        self._digests = [_digest(key) for key in keys]

    def tenant(self, key: str | None) -> str:
        """The key's tenant, which is the same on every router. Without keys, all are one."""
        if not self._digests:
            return ""
        if not key:
            raise Unauthenticated("An API key is needed: send `Authorization: Bearer KEY`.")
        # Digests are of one length, and all are compared, so the time taken tells nothing.
        shown = _digest(key)
        if not sum(hmac.compare_digest(shown, digest) for digest in self._digests):
            raise Unauthenticated("The API key is not valid.")
        return shown.hex()
