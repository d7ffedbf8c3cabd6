"""Credentials in URLs: remove them from a URL that is shared, and mask them in messages.

Credentials are the user info and the query. Each function also accepts fsspec's chained URLs, such as
`simplecache::ftp://user:password@host/evidence`, and leaves a file path unchanged.
"""

import re
from typing import NamedTuple
from urllib.parse import unquote, unquote_plus

MASK = "***"

_SCHEME = "[A-Za-z][A-Za-z0-9+._-]*"
# An IPv6 address or a password may also contain "::".
_CHAIN_SEPARATOR = re.compile(rf"::(?={_SCHEME}:[:/])")
_URL = re.compile(
    rf"(?P<prefix>(?:{_SCHEME}://)?)(?:(?P<user_info>[^/?#]*)@)?(?P<host>[^/?#]*)(?P<path>[^?#]*)"
    r"(?:\?(?P<query>[^#]*))?(?P<fragment>.*)",
    re.DOTALL,
)
# A shorter query value is an option such as `ssl=1`. Masking it would corrupt unrelated text.
_MIN_QUERY_SECRET_LENGTH = 6


class _UrlParts(NamedTuple):
    prefix: str
    user_info: str
    host: str
    path: str
    query: str
    fragment: str

    @property
    def is_file_path(self) -> bool:
        return self.prefix == "file://" or not (self.prefix or ":" in self.user_info + self.host)

    @property
    def has_secret_user_info(self) -> bool:
        """Return whether the user info has a password, or is an HTTP user name, which is often a token.

        In other schemes, a user name alone is a login, a container or a bucket.
        """
        return ":" in self.user_info or (bool(self.user_info) and self.prefix.lower().startswith("http"))

    @property
    def is_ambiguous(self) -> bool:
        """Return whether a password with an unescaped `/`, `?` or `#` may extend to a later `@`."""
        return ":" in self.user_info + self.host and "@" in self.path + self.query + self.fragment

    def format_url(self, user_info: str, query: str) -> str:
        return (
            f"{self.prefix}{user_info and user_info + '@'}{self.host}{self.path}{query and '?' + query}{self.fragment}"
        )


def get_scheme(url: str) -> str:
    """Return the scheme of `url` in lower case. For a chained URL, return that of the last segment."""
    return _CHAIN_SEPARATOR.split(url)[-1].partition(":")[0].lower()


def strip_credentials(url: str) -> str:
    """Return `url` without its credentials, for a party that connects with its own."""
    return "::".join(
        segment if parts.is_file_path else parts.format_url("" if parts.has_secret_user_info else parts.user_info, "")
        for segment, parts in _split_url(url)
    )


def redact_url(url: str) -> str:
    """Return `url` for display, with its user info and query masked. `url` may be malformed."""
    return "::".join(_redact_segment(segment, parts) for segment, parts in _split_url(url))


def redact_message(message: str, url: str) -> str:
    """Mask the credentials of `url` in `message`, such as the text of a library's exception.

    If a password may contain a delimiter, replace all of `message`: a library can quote any part of that password as
    a host, a port or a path.
    """
    message = message.replace(url, redact_url(url))
    secrets = set[str]()
    for _, parts in _split_url(url):
        if parts.is_file_path:
            continue
        if parts.is_ambiguous or "::" in parts.user_info:
            return "details are hidden, because the URL's password may contain an unescaped /, ?, # or ::"
        if parts.has_secret_user_info:
            secrets.update((parts.user_info, parts.user_info.partition(":")[2]))
        values = (parameter.partition("=")[2] for parameter in parts.query.split("&"))
        secrets.update(value for value in (parts.query, *values) if len(value) >= _MIN_QUERY_SECRET_LENGTH)
    spellings = {spelling for secret in secrets for spelling in (secret, unquote(secret), unquote_plus(secret))}
    for spelling in sorted(filter(str.strip, spellings), key=len, reverse=True):
        message = message.replace(spelling, MASK)
    return message


def append_path(url: str, name: str) -> str:
    """Return the URL or file path of the subdirectory `name` of `url`."""
    for segment, parts in _split_url(url):
        # In a chained URL, fsspec takes the path from the first segment that has one.
        if parts.prefix and not parts.is_file_path:
            child = parts._replace(path=f"{parts.path.rstrip('/')}/{name}")
            return url.replace(segment, child.format_url(parts.user_info, parts.query), 1)
    return f"{url.rstrip('/')}/{name}"


def _split_url(url: str) -> list[tuple[str, _UrlParts]]:
    """Return each segment of a chained URL with its parts. `_URL` matches every string."""
    matches = (_URL.fullmatch(segment) for segment in _CHAIN_SEPARATOR.split(url))
    return [(match.string, _UrlParts(**match.groupdict(""))) for match in matches if match]


def _redact_segment(segment: str, parts: _UrlParts) -> str:
    if parts.is_file_path:
        return segment
    if parts.is_ambiguous:
        return parts.prefix + MASK
    return parts.format_url(parts.user_info and MASK, parts.query and MASK)
