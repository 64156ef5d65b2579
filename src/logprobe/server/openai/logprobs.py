"""The three shapes in which this dialect gives logprobs."""

from collections.abc import Callable, Sequence

from logprobe.backends.step import Scores
from logprobe.server.values import finite
from logprobe.server.wire import Json
from logprobe.text.vocabulary import Vocabulary

Namer = Callable[[int], str]
id_name: Namer = "token_id:{}".format


def _alternatives(
    scores: Scores, top: int, chosen: Sequence[int] = ()
) -> tuple[Sequence[Sequence[int]], list[list[float]]]:
    """For each position, the ids and values of the chosen tokens or else of the `top` best."""
    if chosen:
        return [chosen] * len(scores), finite(scores.chosen).tolist()
    kept = slice(None if top < 0 else top)
    return scores.top_ids[:, kept].tolist(), finite(scores.top_values[:, kept]).tolist()


class CompletionLogprobs:
    """Parallel lists, with maps that hold the actual token first and then its alternatives."""

    def __init__(self, name: Namer, top: int) -> None:
        self._name, self._top = name, top
        self.lists: Json = {
            "text_offset": [],
            "token_logprobs": [],
            "tokens": [],
            "top_logprobs": [],
        }

    def add(
        self, ids: Sequence[int], offsets: Sequence[int], scores: Scores, chosen: Sequence[int] = ()
    ) -> None:
        """Tokens that have no row of scores, as a prompt's first, come first and get null."""
        name, unscored = self._name, [None] * (len(ids) - len(scores))
        tokens, values = list(map(name, ids)), finite(scores.values).tolist()
        rows = zip(
            tokens[len(unscored) :], values, *_alternatives(scores, self._top, chosen), strict=True
        )
        maps = []
        for token, value, others, other_values in rows:
            entry = {token: value}
            entry.update(zip(map(name, others), other_values, strict=True))
            maps.append(entry)
        self.lists["text_offset"] += offsets
        self.lists["token_logprobs"] += unscored + values
        self.lists["tokens"] += tokens
        self.lists["top_logprobs"] += unscored + maps


def chat_logprobs(
    vocabulary: Vocabulary, name: Namer, ids: Sequence[int], scores: Scores, chosen: Sequence[int]
) -> list[Json]:
    def entry(token: int, value: float) -> Json:
        return {"token": name(token), "logprob": value, "bytes": list(vocabulary.pieces[token])}

    rows = zip(ids, finite(scores.values).tolist(), *_alternatives(scores, -1, chosen), strict=True)
    return [
        entry(token, value) | {"top_logprobs": list(map(entry, others, other_values))}
        for token, value, others, other_values in rows
    ]


def prompt_logprobs(
    vocabulary: Vocabulary, prompt: Sequence[int], scores: Scores, top: int, first: int = 1
) -> list[Json | None]:
    """For each prompt token, a map from id to logprob, rank and text; null before `first`."""
    labels = vocabulary.labels
    positions: list[Json | None] = [None] * min(first, len(prompt))
    own = zip(prompt[first:], finite(scores.values).tolist(), scores.ranks.tolist(), strict=False)
    for (token, value, rank), others, values in zip(own, *_alternatives(scores, top), strict=True):
        entries = {str(token): {"logprob": value, "rank": rank, "decoded_token": labels[token]}}
        for place, other in enumerate(others):
            if other != token:
                entries[str(other)] = {
                    "logprob": values[place],
                    "rank": place + 1,
                    "decoded_token": labels[other],
                }
        positions.append(entries)
    return positions
