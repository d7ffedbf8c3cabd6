"""The HTTP errors of the service. Each has a JSON body with a stable `code` and a `detail` for display."""

import logging

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from ledger.errors import DecodeError, FedLedgerError, MissingEvidenceError, RuleViolationError, SignatureError

_CLIENT_ERRORS = {
    DecodeError: (400, "malformed"),
    SignatureError: (400, "invalid_signature"),
    RuleViolationError: (409, "rule_violation"),
    MissingEvidenceError: (409, "missing_evidence"),
}
_logger = logging.getLogger("fedledger")


class RequestError(Exception):
    """A request is refused with the HTTP `status`."""

    def __init__(self, status: int, code: str, detail: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(detail)
        self.status = status
        self.code = code
        self.headers = headers


def add_error_handlers(app: FastAPI) -> None:
    """Make `app` answer each expected exception with an error body."""
    for error_class in (RequestError, RequestValidationError, FedLedgerError, OSError):
        app.add_exception_handler(error_class, _build_response)


async def _build_response(request: Request, error: Exception) -> JSONResponse:
    refusal = _to_request_error(request, error)
    return JSONResponse({"code": refusal.code, "detail": str(refusal)}, refusal.status, refusal.headers)


def _to_request_error(request: Request, error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        return RequestError(400, "malformed", f"The parameter {first['loc'][-1]} is invalid: {first['msg']}.")
    for error_class, (status, code) in _CLIENT_ERRORS.items():
        if isinstance(error, error_class):
            return RequestError(status, code, str(error))
    # The message may contain local paths, so it goes to the log only.
    _logger.warning("%s %s failed: %s", request.method, request.url.path, error)
    return RequestError(503, "unavailable", "The service cannot use its chain or its store. Its log has the cause.")
