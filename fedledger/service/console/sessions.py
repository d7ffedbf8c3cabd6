"""The console's login token and its sessions, which last until logout, expiry or a restart of the service."""

import secrets
import threading
import time
from dataclasses import dataclass, field

from ledger.records.encoding import sha256

SESSION_SECONDS = 12 * 3600
MAX_SESSIONS = 32


@dataclass(frozen=True)
class Session:
    """A login. The browser holds `id` in a cookie, and repeats `csrf_token` in every form."""

    expires_at: float
    id: str = field(default_factory=secrets.token_urlsafe)
    csrf_token: str = field(default_factory=secrets.token_urlsafe)


def is_same_secret(given: str, expected: str) -> bool:
    """Compare two secrets in constant time."""
    return secrets.compare_digest(given.encode(), expected.encode())


class SessionStore:
    """The newest `MAX_SESSIONS` sessions that were opened with `token`. It is thread-safe."""

    def __init__(self, token: str) -> None:
        if not token.strip():
            raise ValueError("token must not be empty.")
        self._token = token.strip()
        self._sessions: dict[str, Session] = {}
        self._lock = threading.Lock()
        # A cookie is not specific to a port, so two consoles on one host need different names.
        self.cookie_name = f"fedledger_{sha256(f'cookie name {self._token}'.encode()).hex()[:8]}"

    def open_session(self, token: str) -> Session | None:
        """Return a new session, or None if `token` is not the login token."""
        if not is_same_secret(token.strip(), self._token):
            return None
        session = Session(time.time() + SESSION_SECONDS)
        with self._lock:
            self._sessions[session.id] = session
            if len(self._sessions) > MAX_SESSIONS:
                del self._sessions[next(iter(self._sessions))]
        return session

    def get_session(self, session_id: str) -> Session | None:
        """Return the session `session_id`, or None if it is unknown or expired."""
        session = self._sessions.get(session_id)
        return session if session and time.time() < session.expires_at else None

    def close_session(self, session: Session) -> None:
        """End `session`."""
        with self._lock:
            self._sessions.pop(session.id, None)
