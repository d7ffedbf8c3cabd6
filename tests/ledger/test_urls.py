"""Removal and masking of credentials in URLs."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ledger.storage.urls import redact_message, redact_url, strip_credentials


@pytest.mark.parametrize(
    ("url", "redacted", "stripped"),
    [
        ("ftp://ann:hunter2@host:21/evidence", "ftp://***@host:21/evidence", "ftp://host:21/evidence"),
        ("ftp://ann:hun@ter2@[::1]:21/e", "ftp://***@[::1]:21/e", "ftp://[::1]:21/e"),
        ("https://hunter2@node/rpc#1/0xab/7", "https://***@node/rpc#1/0xab/7", "https://node/rpc#1/0xab/7"),
        ("postgresql://db/name?password=hunter2", "postgresql://db/name?***", "postgresql://db/name"),
        ("abfs://box@account/e?sig=hunter2", "abfs://***@account/e?***", "abfs://box@account/e"),
        ("simplecache::ftp://ann:hunter2@host/e", "simplecache::ftp://***@host/e", "simplecache::ftp://host/e"),
        ("zip://e::ftp://ann:hun::ter2@host/a.zip", "zip://e::ftp://***@host/a.zip", "zip://e::ftp://host/a.zip"),
        ("ann:hunter2@node:8545", "***@node:8545", "node:8545"),
    ],
)
def test_credentials_are_masked_and_stripped(url, redacted, stripped):
    assert redact_url(url) == redacted
    assert strip_credentials(url) == stripped
    assert "ter2" not in redact_message(f"Cannot open {url}.", url)


@pytest.mark.parametrize(
    "url",
    ["", "evidence", "/mnt/a@b/what?", "file:///mnt/what?", "s3://bucket/team@2027", "http://[::1]:8545#1/0xab/7"],
)
def test_url_without_credentials_is_unchanged(url):
    assert redact_url(url) == strip_credentials(url) == redact_message(url, url) == url


def test_login_without_password_is_kept_for_other_members():
    assert strip_credentials("sftp://ann@host/evidence") == "sftp://ann@host/evidence"


def test_decoded_password_is_masked_in_message():
    assert redact_message("530 bad login p@ss", "ftp://ann:p%40ss@host/e") == "530 bad login ***"


@settings(derandomize=True, max_examples=300)
@given(st.text("XYZ7:/?#@%&= ", min_size=1), st.sampled_from(["", "simplecache::"]), st.sampled_from(["", "?t=XYZXYZ"]))
def test_unescaped_password_is_masked(password, chain_prefix, query):
    url = f"{chain_prefix}ftp://ann:{password}@host/evidence{query}"
    for text in (redact_url(url), redact_message(f"Cannot open {url}", url)):
        assert not set(text) & set("XYZ7")
