"""A model's tokenizer, as its files describe it."""

import sys
from itertools import accumulate
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, Encoding, processors

from logprobe.errors import ModelError, RequestError
from logprobe.models.files.hub import read_json
from logprobe.text.sentencepiece import from_sentencepiece

_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


class Tokenizer:
    def __init__(self, folder: Path, most_characters: int = sys.maxsize) -> None:
        self._most_characters = most_characters
        named = read_json(folder / "special_tokens_map.json")
        self.config = named | read_json(folder / "tokenizer_config.json")
        tokens = {f"{role}_token": self.config.get(f"{role}_token") for role in _ROLES}
        self.special_tokens: dict[str, str] = {
            key: token["content"] if isinstance(token, dict) else token
            for key, token in tokens.items()
            if token
        }
        try:
            self.backend = self._load(folder)
        except Exception as error:  # The library raises the base class itself.
            raise ModelError(f"the tokenizer in {folder} cannot be read: {error}") from error
        self.backend.no_truncation()
        self.backend.no_padding()

    def _load(self, folder: Path) -> tokenizers.Tokenizer:
        added = {int(i): token for i, token in self.config.get("added_tokens_decoder", {}).items()}
        if (folder / "tokenizer.json").is_file():
            backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        elif (folder / "tokenizer.model").is_file():
            names = {i: token["content"] for i, token in added.items()}
            backend = from_sentencepiece((folder / "tokenizer.model").read_bytes(), names)
            backend.post_processor = self._framing(backend)
        else:
            raise FileNotFoundError("there is no tokenizer.json and no tokenizer.model")
        known = {token.content for token in backend.get_added_tokens_decoder().values()}
        backend.add_tokens(
            [AddedToken(**added[i]) for i in sorted(added) if added[i]["content"] not in known]
        )
        known |= {token["content"] for token in added.values()}
        backend.add_special_tokens([t for t in self.special_tokens.values() if t not in known])
        return backend

    def _framing(self, backend: tokenizers.Tokenizer) -> Any:
        def frame(role: str, default: str, wanted: bool) -> list[str]:
            token = self.special_tokens.get(f"{role}_token", default)
            return [token] if self.config.get(f"add_{role}_token", wanted) else []

        before, after = frame("bos", "<s>", True), frame("eos", "</s>", False)
        return processors.TemplateProcessing(
            single=[*before, "$A", *after],
            pair=[*before, "$A", *after, *before, "$B", *after],
            special_tokens=[(token, backend.token_to_id(token)) for token in before + after],
        )

    def id_of(self, token: str | None) -> int | None:
        return None if token is None else self.backend.token_to_id(token)

    def encode(self, text: str, add_special_tokens: bool) -> Encoding:
        if len(text) > self._most_characters:  # Tokenizing takes a hundred bytes for each.
            raise RequestError(
                None,
                f"a text of {len(text)} characters is over the limit of {self._most_characters} "
                "(--max-prompt-characters)",
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                None, f"the text is not valid Unicode at character {error.start}"
            ) from None
        # Only the batch form lets other threads run meanwhile.
        return self.backend.encode_batch([text], add_special_tokens=add_special_tokens)[0]

    def encode_within(
        self, texts: tuple[str, ...], limit: int | None, side: str, add_special_tokens: bool
    ) -> Encoding:
        """One text or a pair, cut to `limit` between the special tokens, the longer text first."""
        parts = [self.encode(text, add_special_tokens=False) for text in texts]
        if limit is not None:
            frame = self.backend.num_special_tokens_to_add(len(parts) == 2) * add_special_tokens
            if (room := limit - frame) < len(parts):
                raise RequestError("truncate_prompt_tokens", "it leaves no room for the text")
            for count, part in zip(range(len(parts), 0, -1), sorted(parts, key=len), strict=True):
                part.truncate(room // count, direction=side)
                room -= len(part)
        pair = parts[1] if len(parts) == 2 else None
        return self.backend.post_process(parts[0], pair, add_special_tokens)

    def decode(self, ids: list[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=False)


def text_offsets(encoding: Encoding) -> list[int]:
    """Where each token begins in the text that was encoded, with the space that belongs to it."""
    spans = encoding.offsets
    ends = [0, *accumulate((end for _, end in spans), max)]
    return [
        min(start, before) if end else before
        for (start, end), before in zip(spans, ends, strict=False)
    ]
