"""Checks of a browser's request: DNS rebinding, cross-site request forgery and the size of a form."""

from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
from urllib.parse import parse_qsl, urlsplit

from fastapi import HTTPException, Request

from fedledger.service.console.sessions import Session, is_same_secret
from ledger.remote.addresses import is_loopback_host

MAX_FORM_BYTES = 4096


def check_loopback_host(request: Request) -> None:
    """Refuse a Host header that DNS could have pointed at this machine. Over TLS, the certificate does that."""
    with suppress(ValueError):
        hostname = urlsplit(f"//{request.headers.get('host', '')}").hostname or ""
        if is_loopback_host(hostname):
            return
    raise HTTPException(HTTPStatus.MISDIRECTED_REQUEST, "Without TLS, open the console at localhost or 127.0.0.1.")


def check_same_origin(request: Request) -> None:
    """Refuse a request that another origin caused, including another port of the same host."""
    if fetch_site := request.headers.get("sec-fetch-site"):
        is_same_origin = fetch_site == "same-origin"
    else:
        origin = request.headers.get("origin")
        is_same_origin = origin is None or origin.partition("://")[2] == request.headers.get("host")
    if not is_same_origin:
        raise HTTPException(HTTPStatus.FORBIDDEN, "The request came from another origin. Nothing was changed.")


def check_csrf_token(form: Mapping[str, str], session: Session) -> None:
    """Refuse a `form` that is not from a page of `session`."""
    if not is_same_secret(form.get("csrf_token", ""), session.csrf_token):
        raise HTTPException(HTTPStatus.FORBIDDEN, "The form is from another session. Nothing was changed.")


async def read_form(request: Request) -> dict[str, str]:
    """Return the fields of a URL-encoded, same-origin form of at most `MAX_FORM_BYTES`."""
    check_same_origin(request)
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_FORM_BYTES:
            raise HTTPException(HTTPStatus.CONTENT_TOO_LARGE, f"A form has at most {MAX_FORM_BYTES} bytes.")
    return dict(parse_qsl(body.decode(errors="replace")))
