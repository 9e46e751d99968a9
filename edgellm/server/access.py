"""Who may use the server."""

import ipaddress
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from edgellm.server.errors import Refusal


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _names_loopback(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        return False


def check_access(headers: Headers, api_key: str | None) -> None:
    if api_key:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        same = secrets.compare_digest(given.encode("latin-1"), api_key.encode())
        if scheme.lower() != "bearer" or not same:
            raise Refusal(401, "Send the server's API key as a bearer token.", "invalid_api_key")
        return
    # A browser names the page in Origin. A page that points its own name here shows in Host.
    urls = [f"//{headers.get('host', 'localhost')}", *headers.getlist("origin")]
    if not all(map(_names_loopback, urls)):
        raise Refusal(
            403, "Without an API key, this server answers only to localhost and its own pages."
        )
