"""Headless Chromium, which may request only the page under test."""

import shutil
from contextlib import contextmanager

CHROMIUM_ARGUMENTS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def launch_chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_ARGUMENTS)
        try:
            yield browser
        finally:
            browser.close()


@contextmanager
def open_url(browser, url, width=1100, expected_errors=(), **options):
    """Yield the page at `url`. A script error, a CSP violation or a request outside `url` fails the test.

    A console message that contains one of `expected_errors` is ignored.
    """
    page = browser.new_page(viewport={"width": width, "height": 844 if width < 700 else 900}, **options)
    errors = []
    page.set_default_timeout(180_000)  # compiling Plotly is slow under CPU load
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("console", lambda message: message.type in ("error", "warning") and errors.append(message.text))
    page.on("request", lambda request: request.url.startswith(url) or errors.append(request.url))
    try:
        page.goto(url)
        yield page
    finally:
        page.close()
        errors = [error for error in errors if not any(text in error for text in expected_errors)]
        assert not errors, errors


@contextmanager
def open_page(browser, file, width=1100, **options):
    """Yield the rendered report in `file`, with networking disabled."""
    with open_url(browser, file.as_uri(), width, offline=True, **options) as page:
        page.wait_for_selector("body[data-ready]")
        yield page


def launch_chromium_or_skip():
    """Return the context manager of `launch_chromium`, or skip the test if Playwright or Chromium is missing."""
    import pytest

    pytest.importorskip("playwright")
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    return launch_chromium()
