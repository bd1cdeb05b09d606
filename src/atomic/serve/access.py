"""Who may call: the Host and Origin headers, and the API key."""

import hashlib
import hmac
import ipaddress
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from atomic.serve.failures import Refusal


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def is_loopback(name: str) -> bool:
    address = _address(name)
    return address.is_loopback if address else name == "localhost"


def _name_in(host: str) -> str:
    try:
        return (urlsplit(f"//{host}").hostname or "").removesuffix(".")
    except ValueError:
        return ""


@dataclass(frozen=True)
class Access:
    host: str  # that the server listens on
    allowed_hosts: Sequence[str] = ()
    origins: Sequence[str] = ()
    keys: Sequence[str] = ()

    def _knows(self, name: str) -> bool:
        """A web page can point a public name of its own at this server, but none of these."""
        given = map(_name_in, (self.host, *self.allowed_hosts, "0.0.0.0", "host.docker.internal"))
        if "*" in self.allowed_hosts or is_loopback(name) or (name and name in given):
            return True
        if is_loopback(self.host):
            return False
        own = name == socket.gethostname().lower()
        return own or bool(_address(name)) or "." not in name or name.endswith(".local")

    def check_sender(self, headers: Mapping[str, str]) -> None:
        host, origin = headers.get("host"), headers.get("origin")
        if host is not None and not self._knows(_name_in(host)):
            message = "the Host header does not name this server; add it with --allowed-hosts"
            raise Refusal(403, message, "host_not_allowed")
        # Without CORS a page could not read the reply, but could still make the server work.
        if origin is not None and not {origin, "*"} & set(self.origins):
            message = f"the origin {origin[:200]!r} may not call; allow it with --cors-origins"
            raise Refusal(403, message, "origin_not_allowed")

    def owner(self, headers: Mapping[str, str]) -> str:
        """Checks the API key, and returns a name for its holder; "" if the server has no keys."""
        scheme, _, key = headers.get("authorization", "").partition(" ")
        # Anthropic's clients may send both headers, with a placeholder in one.
        for given in (key if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            data = given.strip().encode()
            if any(hmac.compare_digest(data, known.encode()) for known in self.keys):
                return hashlib.sha256(data).hexdigest()
        if self.keys:
            message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
            raise Refusal(401, message, "invalid_api_key")
        return ""
