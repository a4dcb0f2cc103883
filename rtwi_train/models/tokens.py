"""Tokenising in which only trusted text can hold special tokens."""

import re
from collections.abc import Iterable, Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_SLOT = re.compile("\0([0-9]+)\0")


def slot(index: int) -> str:
    """Marks the place of an untrusted text in a template."""
    return f"\0{index}\0"


class Tokens:
    """A tokenizer for templates, which may hold special tokens, and for the texts that fill them, which may not."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._whole = Tokenizer.from_str(tokenizer.to_str())  # a copy, because processors turn padding on and off
        self._whole.no_padding()
        self._whole.no_truncation()
        added = {token.content: number for number, token in tokenizer.get_added_tokens_decoder().items()}
        self.special = {text: number for text, number in added.items() if text.replace("▁", " ").strip()}
        self._any_special = _splitter(self.special)
        # The same tokenizer without its added tokens, so that no text can spell one.
        self._plain = Tokenizer(tokenizer.model)
        self._plain.normalizer, self._plain.pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer

    def template(self, template: str, texts: Sequence[str] = ()) -> list[int]:
        """Tokenise a template, with each slot replaced by its text as plain text."""
        pieces = self._any_special.split(template)
        pieces[::2] = [piece and _SLOT.sub(lambda match: texts[int(match[1])], piece) for piece in pieces[::2]]
        return self._encode(pieces)

    def text(self, text: str, allowed: Iterable[str]) -> list[int]:
        """Tokenise text in which only the allowed special tokens count as such."""
        return self._encode(_splitter(self.special.keys() & allowed).split(text))

    def special_in(self, text: str) -> list[str]:
        return self._any_special.findall(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self._whole.decode(ids, skip_special_tokens=False)

    def spell(self, ids: Sequence[int]) -> tuple[str, list[int]]:
        """The text, and how many of its characters each token completes."""
        stream, text = DecodeStream(skip_special_tokens=False), self.decode(ids)
        lengths = [len(stream.step(self._whole, token) or "") for token in ids]
        if lengths:  # the stream holds back a last character that is incomplete
            lengths[-1] = max(len(text) - sum(lengths[:-1]), 0)
        return text, lengths

    def _encode(self, pieces: list[str]) -> list[int]:
        """Pieces alternate: plain text, then a special token."""
        # JSON escapes can hold lone surrogates, which the tokenizer refuses.
        pieces[::2] = [piece.encode(errors="replace").decode() for piece in pieces[::2]]
        if not self._any_special.search("\0".join(pieces[::2])):
            return self._whole.encode("".join(pieces), add_special_tokens=False).ids
        ids = []
        for index, piece in enumerate(pieces):
            ids += [self.special[piece]] if index % 2 else self._plain.encode(piece).ids
        return ids


def _splitter(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("(" + ("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)") + ")")
