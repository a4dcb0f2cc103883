"""Tokenising in which only trusted text can hold special tokens."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from tokenizers import Tokenizer

_SLOT = re.compile("\0([0-9]+)\0")


def slot(index: int) -> str:
    """Marks the place of an untrusted text in a template."""
    return f"\0{index}\0"


class Tokens:
    def __init__(self, tokenizer: Any) -> None:
        self._backend = tokenizer.backend_tokenizer
        self.special: dict[str, int] = tokenizer.get_added_vocab()
        self._any_special = _splitter(self.special)
        # The same tokenizer without its added tokens, so that no text can spell one.
        self._plain = Tokenizer(self._backend.model)
        self._plain.normalizer = self._backend.normalizer
        self._plain.pre_tokenizer = self._backend.pre_tokenizer

    def template(self, template: str, texts: Sequence[str] = ()) -> list[int]:
        """Tokenise a template, with each slot replaced by its text as plain text."""
        pieces = self._any_special.split(template)
        pieces[::2] = [piece and _SLOT.sub(lambda match: texts[int(match[1])], piece) for piece in pieces[::2]]
        return self._encode(pieces)

    def text(self, text: str, allowed: Iterable[str]) -> list[int]:
        """Tokenise text in which only the allowed special tokens count as such."""
        return self._encode(_splitter(self.special.keys() & allowed).split(text))

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)

    def spell(self, ids: Sequence[int]) -> tuple[str, list[int]]:
        """The text, and how many of its characters each token completes."""
        lengths: list[int] = []
        pending: list[int] = []
        for token in ids:
            pending.append(token)
            piece = self.decode(pending)
            unfinished = piece.endswith("\N{REPLACEMENT CHARACTER}") and len(pending) < 8  # a character's first bytes
            lengths.append(0 if unfinished else len(piece))
            if not unfinished:
                pending = []
        text = self.decode(ids)
        if lengths:
            lengths[-1] = max(len(text) - sum(lengths[:-1]), 0)
        return text, lengths

    def _encode(self, pieces: list[str]) -> list[int]:
        """Pieces alternate: plain text, then a special token."""
        ids = []
        for index, piece in enumerate(pieces):
            if index % 2:
                ids.append(self.special[piece])
            elif piece:
                # JSON escapes can hold lone surrogates, which the tokenizer refuses.
                ids += self._plain.encode(piece.encode(errors="replace").decode()).ids
        return ids


def _splitter(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("(" + ("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)") + ")")
