"""The bytes and the name of every token, in tables built once."""

import json
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import tokenizers

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
# Byte-level vocabularies spell the other bytes, in order, with the characters from U+0100 on.
_UNPRINTABLE = dict(enumerate((b for b in range(256) if b not in _PRINTABLE), start=0x100))


def _stages(decoder: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield decoder
    for inner in decoder.get("decoders", ()):
        yield from _stages(inner)


def _byte_level(piece: str) -> bytes:
    try:
        return piece.translate(_UNPRINTABLE).encode("latin-1")
    except UnicodeEncodeError:
        return piece.encode()


def _word_piece(piece: str) -> bytes:
    return (piece[2:] if piece.startswith("##") else f" {piece}").encode()


def _sentence_piece(piece: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()


def _text(piece: bytes) -> str | None:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return None


class Vocabulary:
    """The tables for all ids of a model. Those that its tokenizer lacks have no bytes."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, size: int) -> None:
        decoder = json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {}
        stages = {stage.get("type"): stage for stage in _stages(decoder)}
        convert: Callable[[str], bytes] = (
            _byte_level
            if "ByteLevel" in stages
            else _word_piece
            if "WordPiece" in stages
            else _sentence_piece
        )
        # Such a tokenizer puts a space before every text, and takes it away on decoding.
        self.strips_first_space = (
            "Strip" in stages
            or "WordPiece" in stages
            or stages.get("Metaspace", {}).get("prepend_scheme", "never") != "never"
        )
        spellings = [tokenizer.id_to_token(token) or "" for token in range(size)]
        self.pieces = [convert(spelling) if spelling else b"" for spelling in spellings]
        added = {i: token for i, token in tokenizer.get_added_tokens_decoder().items() if i < size}
        if convert is not _sentence_piece:
            for token, entry in added.items():
                self.pieces[token] = entry.content.encode()
        self.special = frozenset(token for token, entry in added.items() if entry.special)
        self._stripping = {token for token, entry in added.items() if entry.lstrip}
        # None for a piece that is not whole characters.
        self.texts = [_text(piece) for piece in self.pieces]
        self.labels = [
            "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece) if text is None else text
            for text, piece in zip(self.texts, self.pieces, strict=True)
        ]
        self.keys = self._distinct(spellings)
        self._overrunning: dict[tuple[str, str], list[int]] = {}

    @cached_property
    def word_starts(self) -> list[int]:
        """The tokens that begin with a space, or take in the space before them."""
        pieces = enumerate(self.pieces)
        return [t for t, piece in pieces if piece.startswith(b" ") or t in self._stripping]

    def overrunning(self, held: str, marker: str) -> list[int]:
        """The tokens that end a marker and go on behind it, after a start of it that is `held`."""
        if (held, marker) not in self._overrunning:
            start, whole = held.encode(), marker.encode()
            found = [t for t, piece in enumerate(self.pieces) if whole in (start + piece)[:-1]]
            self._overrunning[held, marker] = found
        return self._overrunning[held, marker]

    def _distinct(self, spellings: list[str]) -> list[str]:
        """Labels that can key a map. In a clash, a byte token gives way to an ordinary one."""
        keys, taken = list(self.labels), set()
        for token in sorted(range(len(keys)), key=lambda token: spellings[token].startswith("<0x")):
            if keys[token] in taken or keys[token].startswith("token_id:"):
                keys[token] = f"token_id:{token}"
            taken.add(keys[token])
        return keys
