"""Addresses of servers. They are logged and saved with a run, so they may not hold secrets."""

from urllib.parse import urlsplit

from rtwi_train.core.errors import InputError


def check_address(url: str, whose: str, key_variable: str) -> None:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise InputError(f"{whose}'s address must be a URL such as http://localhost:8000/v1")
    if parts.username is not None or parts.query:
        raise InputError(f"{whose}'s address cannot hold a user or a query; put its key in {key_variable}")
