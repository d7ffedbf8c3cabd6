from tests.fl_core.audit.conftest import federation, home, template  # noqa: F401
