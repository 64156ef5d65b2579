"""Four workloads, as bodies for /v1/completions."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

Body = dict[str, Any]
# What lm-evaluation-harness sends.
_SCORING = {"max_tokens": 1, "temperature": 0, "logprobs": 1, "echo": True}


class Tokens:
    """Hands out stretches of the user's text in order, or else of random words."""

    def __init__(self, words: Sequence[int], text: Sequence[int] | None, seed: int) -> None:
        self._words, self._text, self._used = words, text, 0
        self.random = random.Random(seed)

    def take(self, count: int) -> list[int]:
        if self._text is None:
            return self.random.choices(self._words, k=count)
        start, self._used = self._used, self._used + count
        if self._used > len(self._text):
            # Using them again would measure the server's cache.
            raise ValueError(f"the prompts have {len(self._text)} tokens, too few for these runs")
        return list(self._text[start : self._used])


@dataclass(frozen=True)
class Workload:
    bodies: list[Body]

    @property
    def tokens(self) -> int:
        """Those that the client asks about, so work that a server avoids counts in its favour."""
        return sum(
            len(prompt) if body.get("echo") else body["max_tokens"] * body.get("n", 1)
            for body in self.bodies
            for prompt in body["prompt"]
        )


def choice(tokens: Tokens) -> Workload:
    """32 questions with their examples, each with four endings, 16 prompts a request."""
    prompts = []
    for _ in range(32):
        context = tokens.take(tokens.random.randint(160, 280))
        prompts += [context + tokens.take(tokens.random.randint(1, 9)) for _ in range(4)]
    return Workload([{"prompt": prompts[i : i + 16], **_SCORING} for i in range(0, 128, 16)])


def perplexity(tokens: Tokens) -> Workload:
    """12 unrelated windows of 1,023 tokens, every token scored."""
    return Workload([{"prompt": [tokens.take(1023)], **_SCORING} for _ in range(12)])


def rollout(tokens: Tokens) -> Workload:
    """8 questions, with 8 samples each of 128 tokens and their logprobs."""
    sampling = {"n": 8, "max_tokens": 128, "temperature": 1, "logprobs": 0, "ignore_eos": True}
    questions = [tokens.take(tokens.random.randint(40, 80)) for _ in range(8)]
    return Workload([{"prompt": [ids], "stream": True, **sampling} for ids in questions])


def single(tokens: Tokens) -> Workload:
    """One greedy stream of 256 tokens with 5 top logprobs."""
    sampling = {"max_tokens": 256, "temperature": 0, "logprobs": 5, "ignore_eos": True}
    return Workload([{"prompt": [tokens.take(60)], "stream": True, **sampling}])


WORKLOADS: dict[str, Callable[[Tokens], Workload]] = {
    make.__name__: make for make in (choice, perplexity, rollout, single)
}
