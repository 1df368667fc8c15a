"""Parses an endpoint's URL and API key, and hides their secrets in any text."""

import base64
import os
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from jaxfourier.errors import InputError

KEY_VARIABLE = "OPENAI_API_KEY"
ROUTES = {"chat": "/chat/completions", "completions": "/completions"}


class Credentials:
    """An endpoint's URL and API key. `public_url` is the form of the URL that is safe to show."""

    def __init__(self, url: str) -> None:
        try:
            parsed = urlsplit(str(url).strip())
            is_valid = parsed.scheme in ("http", "https") and parsed.hostname and parsed.port != 0
            is_valid = is_valid and "@" not in parsed.path + parsed.query + parsed.fragment
        except ValueError:
            is_valid = False
        if not is_valid:  # The message omits the URL, since a password could be anywhere in it.
            raise InputError("--endpoint must be a URL such as http://127.0.0.1:8000/v1.")
        self.key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self.key.isascii() and self.key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} has a character that no key has. Copy the key again.")
        path = parsed.path.rstrip("/")
        self.route = next((name for name, suffix in ROUTES.items() if path.endswith(suffix)), None)
        """The name of the route that the URL ends in, or None if it ends in neither."""
        path = path.removesuffix(ROUTES[self.route]) if self.route else path
        self.base_url = f"{parsed.scheme}://{parsed.netloc}{path}"
        self.public_url = f"{parsed.scheme}://{parsed.netloc.rpartition('@')[2]}{path}"
        self.query = dict(parse_qsl(parsed.query))

        secrets = {self.key, *self.query.values()}
        if "@" in parsed.netloc:
            user, password = unquote(parsed.username or ""), unquote(parsed.password or "")
            secrets |= {password or user, base64.b64encode(f"{user}:{password}".encode()).decode()}
        secrets |= {quote(secret, safe="") for secret in secrets}
        self._secrets = sorted(filter(_is_distinctive, secrets), key=len, reverse=True)

    def redact(self, text: str) -> str:
        """Return `text` with the secrets of the key and the URL replaced by "[hidden]"."""
        for secret in self._secrets:
            text = text.replace(secret, "[hidden]")
        return text


def _is_distinctive(secret: str) -> bool:
    """Return whether a secret is long enough to hide. Hiding "x" or "1" would corrupt answers."""
    return len(secret) >= (8 if secret.isdecimal() else 4)
