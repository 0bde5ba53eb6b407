"""Keeping the maker's tokens and passwords out of a bundle, which is handed to others."""

import os
import re
from collections.abc import Iterable

from runner.contract.errors import IntegrityError
from runner.text import URL_CREDENTIALS

HUB_TOKEN = re.compile(rb"hf_[A-Za-z]{34}(?![A-Za-z])")
# Larger files are weights and archives, in which a token would not show as text.
MAX_SEARCHED_BYTES = 16 << 20
# Anything shorter, such as the login `git@`, also occurs by chance.
MIN_SECRET = 8


class Credentials:
    """The Hub token, and those inside the URLs of the environment's variables and of `texts`."""

    def __init__(self, texts: Iterable[str]) -> None:
        from huggingface_hub import get_token

        in_urls = [found[0] for text in (*os.environ.values(), *texts) for found in URL_CREDENTIALS.finditer(text)]
        self._secrets = {os.fsencode(secret) for secret in (get_token() or "", *in_urls) if len(secret) >= MIN_SECRET}

    def refuse_in(self, content: bytes, what: str) -> None:
        if HUB_TOKEN.search(content) or any(secret in content for secret in self._secrets):
            raise IntegrityError(
                f"{what} holds a token or password, which a bundle must not carry.",
                "Take it out. Downloads also find credentials through `hf auth login` and in ~/.netrc.",
            )
