"""A model's tokenizer: from text to ids, in bounded memory."""

import logging
import math
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Literal

from tokenizers import Encoding, models, normalizers

from logprobe.errors import ModelError, RequestError
from logprobe.formats.folder import read_json
from logprobe.formats.gguf.names import is_gguf
from logprobe.text.gguf_tokenizer import read_gguf_tokenizer
from logprobe.text.pieces import Piece, Span, in_pieces
from logprobe.text.tokenizer_files import read_tokenizer

log = logging.getLogger(__name__)
_STAND_IN = 2**32 - 1  # No token has this id.
Side = Literal["left", "right"]  # Where a text that is too long is truncated.


@dataclass(frozen=True)
class Frame:
    """The special tokens that a tokenizer puts around one text or a pair."""

    opening: list[int]
    between: list[int]
    closing: list[int]
    # How far after the first text the second segment begins, if the tokenizer marks one.
    second_segment: int | None = None

    def __len__(self) -> int:
        return len(self.opening) + len(self.between) + len(self.closing)

    def around(self, first: Sequence[int], second: Sequence[int] = ()) -> list[int]:
        return [*self.opening, *first, *self.between, *second, *self.closing]


class Tokenizer:
    def __init__(
        self, folder: Path, most_characters: int = sys.maxsize, lower_case: bool = False
    ) -> None:
        self.most_characters = most_characters
        named = read_json(folder / "special_tokens_map.json")
        self.config = named | read_json(folder / "tokenizer_config.json")
        try:
            if is_gguf(folder):
                self.backend, self.special_tokens, self.config = read_gguf_tokenizer(folder)
            else:
                self.backend, self.special_tokens = read_tokenizer(folder, self.config)
            if lower_case:
                steps = filter(None, (normalizers.Lowercase(), self.backend.normalizer))
                self.backend.normalizer = normalizers.Sequence(list(steps))
            self._frames = {
                (count, framed): self._find_frame(count, framed)
                for count in (1, 2)
                for framed in (False, True)
            }
        except ModelError:
            raise
        except Exception as error:  # The library raises the base class itself.
            raise ModelError(f"the tokenizer in {folder} cannot be read: {error}") from error
        self._is_bpe = isinstance(self.backend.model, models.BPE)
        self._ids: dict[int, int] = {}  # One object for each id, so a token costs a list 8 bytes.
        self._compare_frame_with_config(folder)

    def _find_frame(self, count: int, framed: bool) -> Frame:
        """Finds the special tokens by encoding stand-ins. A tokenizer does not list them."""
        texts = [self.backend.encode("a", add_special_tokens=False) for _ in range(count)]
        for text in texts:
            text.truncate(0)
            text.pad(1, pad_id=_STAND_IN)
        whole = self.backend.post_process(texts[0], texts[1] if count == 2 else None, framed)
        ids, kinds = whole.ids, whole.type_ids
        first, last = ids.index(_STAND_IN), len(ids) - 1 - ids[::-1].index(_STAND_IN)
        second = kinds.index(1, first + 1) - first - 1 if 1 in kinds[first + 1 :] else None
        return Frame(ids[:first], ids[first + 1 : last], ids[last + 1 :], second)

    def _compare_frame_with_config(self, folder: Path) -> None:
        frame = self.frame()
        for role, added in (("bos", frame.opening), ("eos", frame.closing)):
            wanted = self.config.get(f"add_{role}_token")
            present = self.id_of(self.special_tokens.get(f"{role}_token")) in added
            if isinstance(wanted, bool) and wanted != present:
                log.warning(
                    "%s: tokenizer_config.json has add_%s_token: %s, but tokenizer.json adds %s. "
                    "tokenizer.json is followed, as in transformers 5 and unlike transformers 4",
                    *(folder, role, str(wanted).lower(), "one" if present else "none"),
                )

    def frame(self, add_special_tokens: bool = True, texts: int = 1) -> Frame:
        return self._frames[texts, add_special_tokens]

    def id_of(self, token: str | None) -> int | None:
        return None if token is None else self.backend.token_to_id(token)

    def encode(self, text: str, add_special_tokens: bool, most: float = math.inf) -> list[int]:
        """Tokenizes a text.

        Raises `TooManyTokensError` once a long text has proved to have over `most`.
        """
        return self.frame(add_special_tokens).around(list(self._tokens(text, most)))

    def keep(self, text: str, count: int, side: Side) -> list[int]:
        """At most `count` of a text's tokens, with no special tokens added."""
        if side == "left":
            return list(deque(self._tokens(text), count))
        return list(islice(self._tokens(text), count))

    def count(self, text: str) -> int:
        return sum(len(piece.ids) for piece in self._pieces(text))

    def shorten(self, text: str, count: int, side: Side) -> str:
        """The part of a text that has the tokens which `keep` gives, for a `count` above 0."""
        spans = (span for piece in self._pieces(text) for span in piece.spans)
        kept = list(deque(spans, count + 1) if side == "left" else islice(spans, count + 1))
        if len(kept) <= count:
            return text
        return text[kept[0][1] :] if side == "left" else text[: kept[-2][1]]

    def offsets(self, text: str, add_special_tokens: bool) -> list[int]:
        """Where each token begins in the text, with the space that belongs to it."""
        return self.encode_with_offsets(text, add_special_tokens)[1]

    def encode_with_offsets(
        self, text: str, add_special_tokens: bool, most: float = math.inf
    ) -> tuple[list[int], list[int]]:
        """What `encode` and `offsets` give, from one pass over the text."""
        ids, spans = list[int](), list[Span]()
        for piece in self._pieces(text, most):
            ids += map(self._ids.setdefault, piece.ids, piece.ids)
            spans += piece.spans
        ends = [0, *accumulate((end for _, end in spans), max)]
        starts = [min(start, before) for (start, _), before in zip(spans, ends, strict=False)]
        frame = self.frame(add_special_tokens)
        return frame.around(ids), [0] * len(frame.opening) + starts + ends[-1:] * len(frame.closing)

    def decode(self, ids: list[int], skip_special_tokens: bool = False) -> str:
        return self.backend.decode(ids, skip_special_tokens=skip_special_tokens)

    def _tokens(self, text: str, most: float = math.inf) -> Iterator[int]:
        lists = (piece.ids for piece in self._pieces(text, most))
        return chain.from_iterable(map(self._ids.setdefault, ids, ids) for ids in lists)

    def _pieces(self, text: str, most: float = math.inf) -> Iterator[Piece]:
        if len(text) > self.most_characters:
            raise RequestError(
                None,
                f"a text of {len(text)} characters is over the limit of {self.most_characters} "
                "(--max-prompt-characters)",
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                None, f"the text is not valid Unicode at character {error.start}"
            ) from None
        return in_pieces(self._encode_window, text, most, self._is_bpe)

    def _encode_window(self, text: str) -> Encoding:
        # Only the batch form lets other threads run meanwhile.
        return self.backend.encode_batch([text], add_special_tokens=False)[0]
