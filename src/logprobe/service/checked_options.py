"""Checks a request's options against a model, and prepares what its sequences share."""

import copy
import sys
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np

from logprobe.errors import RequestError
from logprobe.program.arrays import Bitmask, Ints, bitmask_of
from logprobe.program.scores import LogprobSpec
from logprobe.program.step import SamplerSettings
from logprobe.service.limits import at_most
from logprobe.service.loading.model import ServedModel
from logprobe.service.options import SAMPLER_RANGES, Options
from logprobe.service.prompts import Prompt, check_ids, check_length
from logprobe.service.settings import Settings
from logprobe.text.grammar import Grammar, Matcher
from logprobe.text.replies.constraint import AnswerMatcher
from logprobe.text.transcript import OutputText, Stops

# Dividing by less would only overflow on the way to the same token.
GREEDY_BELOW = 1e-5


def _within(field: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        lower = "above 0" if 0 < low < 1 else f"at least {low}"
        unbounded = " and finite" if value > high else ""
        upper = f" and at most {high}" if high < 1e30 else unbounded
        raise RequestError(field, f"must be {lower}{upper}, and is {value}")


class CheckedOptions:
    """Options that are valid for one model, with their masks and compiled grammar.

    Prompts that share options share one of these.
    """

    def __init__(
        self, model: ServedModel, settings: Settings, options: Options, keep_grammar: bool = True
    ) -> None:
        """Checks the options. Without `keep_grammar`, each sequence compiles the grammar again."""
        self.model, self.options, self.settings = model, options, settings
        limits = settings.limits
        _within("n", options.n, 1, float("inf"))
        self.width = options.n if options.best_of is None else options.best_of
        _within("best_of", self.width, options.n, float("inf"))
        at_most("n" if self.width == options.n else "best_of", self.width, limits.max_n, "max-n")
        if options.use_beam_search:
            at_most("n", options.n, limits.max_beam_width, "max-beam-width")
        if options.max_tokens is not None:
            _within("max_tokens", options.max_tokens, 0, float("inf"))
            _within("min_tokens", options.min_tokens, 0, options.max_tokens)
        _within("first_scored", options.first_scored, 1, float("inf"))
        at_most("stop", len(options.stop), limits.max_stops, "max-stops")
        for stop in options.stop:
            if not stop:
                raise RequestError("stop", "a stop string must not be empty")
            at_most("stop", len(stop), limits.max_stop_length, "max-stop-length")
        check_ids(model, "stop_token_ids", options.stop_token_ids)
        _within("length_penalty", options.length_penalty, -32, 32)
        if options.cache_salt == "":
            raise RequestError("cache_salt", "must not be empty")

        if options.first_routed is not None:
            if not model.program.routes_per_token:
                raise RequestError("return_routed_experts", f"{model.name} has no experts")
            if options.use_beam_search:
                raise RequestError("use_beam_search", "it cannot report routed experts")

        self.sampling = self._sampling()
        self.logprob_spec = self._spec("logprobs")
        self.prompt_logprob_spec = self._spec("prompt_logprobs")
        if options.entropy and not (self.logprob_spec or self.prompt_logprob_spec):
            raise RequestError("return_entropy", "it needs logprobs")
        self.stop_ids = frozenset(options.stop_token_ids).union(
            () if options.ignore_eos else model.eos_ids
        )
        self.allowed = self._mask()
        self.banned_sequences = self._bad_words()
        self._hidden = model.vocabulary.special if options.skip_special_tokens else frozenset()
        if options.shown_tokens:
            self._hidden -= {model.tokenizer.id_of(token) for token in options.shown_tokens}
        self.matcher = self._matcher(options.grammar, keep_grammar) if options.grammar else None
        stops = () if options.use_beam_search else options.stop
        matched = self._hidden if options.stops_see_special_tokens else frozenset()
        self._stops = Stops.of(stops, model.vocabulary, matched)

    def with_seed(self, seed: int) -> Self:
        """Copies these options with another seed, which needs no checking or compiling again."""
        other = copy.copy(self)
        other.options = replace(self.options, seed=seed)
        return other

    def _matcher(self, grammar: Grammar, keep: bool) -> Matcher | AnswerMatcher:
        model, layout, limits = self.model, self.options.layout, self.settings.limits
        most = limits.max_grammar_bytes
        at_most(grammar.field, grammar.size(most), most, "max-grammar-bytes")
        matcher = model.grammars.compile(grammar, limits.max_grammar_fuel, keep)
        if not (layout and layout.reasoning) or layout.start == "answer":
            return matcher
        # A pattern that spells the reasoning's opening describes the whole reply.
        spelled = grammar.kind != "json" and layout.reasoning.opening in str(grammar.source)
        if layout.start == "opening" and (spelled or not layout.may_reason):
            return matcher
        answer = replace(layout, calls=None)
        return AnswerMatcher.around(
            matcher, answer, model.tokenizer, model.vocabulary, self._hidden, self.stop_ids
        )

    def _sampling(self) -> SamplerSettings:
        options, values = self.options, dict[str, Any]()
        for name, (low, high) in SAMPLER_RANGES.items():
            value = getattr(options, name)
            if value is None and options.model_defaults:
                value = self.model.defaults.get(name)
            if value is not None:
                _within(name, value, low, high)
                values[name] = value
        if values.get("temperature", 1) < GREEDY_BELOW:
            values["temperature"] = 0.0
        values["top_k"] = min(max(0, values.get("top_k", 0)), self.model.vocab_size)
        check_ids(self.model, "logit_bias", list(options.logit_bias))
        bias = [(token, min(max(value, -100), 100)) for token, value in options.logit_bias.items()]
        return SamplerSettings(**values, logit_bias=bias)

    def _spec(self, field: Literal["logprobs", "prompt_logprobs"]) -> LogprobSpec | None:
        options, size, of_prompt = self.options, self.model.vocab_size, field == "prompt_logprobs"
        ids = options.prompt_logprob_token_ids if of_prompt else options.logprob_token_ids
        check_ids(self.model, "logprob_token_ids", ids)
        if len(ids) > size:
            raise RequestError("logprob_token_ids", f"it has more ids than the vocabulary, {size}")
        if (top := getattr(options, field)) is None:
            return None
        _within(field, top, -1, size)
        top = size if top == -1 else top
        if (limit := self.settings.limits.max_logprobs) is not None:
            at_most(field, top, limit, "max-logprobs")
        return replace(
            self.kind_of_value(of_prompt),
            top=top,
            token_ids=ids,
            pooled=of_prompt and options.pools_prompt_token_ids,
            ids_per_row=self._widest_row() if of_prompt else 0,
            ranks=options.ranks,
            entropy=options.entropy,
        )

    def _widest_row(self) -> int:
        rows, size = self.options.prompt_id_rows or (), self.model.vocab_size
        for row in rows:
            if row and not (min(row) >= -1 and max(row) < size):
                check_ids(self.model, "prompt_id_rows", [token for token in row if token != -1])
        return max(map(len, rows), default=0)

    def id_rows(self) -> Ints | None:
        """The ids of each scored position of the prompt, filled up with -1."""
        spec, rows = self.prompt_logprob_spec, self.options.prompt_id_rows
        if not (spec and spec.ids_per_row and rows):
            return None
        padded = np.full((len(rows), spec.ids_per_row), -1, np.int32)
        for place, row in zip(padded, rows, strict=True):
            place[: len(row)] = row
        return padded

    def kind_of_value(self, of_prompt: bool = False) -> LogprobSpec:
        options = self.options
        default = "tempered" if options.tempered_by_default and not of_prompt else "raw"
        mode = options.logprobs_mode or self.settings.logprobs_mode or f"{default}_logprobs"
        stage: Any = mode.partition("_")[0]
        if of_prompt and stage == "processed":  # Nothing is sampled there, so nothing is processed.
            stage = "raw"
        temperature = self.sampling.temperature or 1.0
        return LogprobSpec(stage=stage, logits=mode.endswith("logits"), temperature=temperature)

    def _mask(self) -> Bitmask | None:
        if (ids := self.options.allowed_token_ids) is None:
            return None
        if not ids:
            raise RequestError("allowed_token_ids", "must not be empty")
        check_ids(self.model, "allowed_token_ids", ids)
        return bitmask_of(ids, self.model.vocab_size)

    def _bad_words(self) -> list[list[int]]:
        at_most(
            "bad_words", len(self.options.bad_words), self.settings.limits.max_stops, "max-stops"
        )
        sequences = []
        for word in self.options.bad_words:
            if not (word := word.lstrip()):
                raise RequestError("bad_words", "a word must not be empty")
            at_most("bad_words", len(word), self.settings.limits.max_stop_length, "max-stop-length")
            for form in (word, f" {word}"):
                ids = self.model.tokenizer.encode(form, add_special_tokens=False)
                check_ids(self.model, "bad_words", ids)
                sequences += [ids] if ids else []
        return sequences

    @property
    def is_open_ended(self) -> bool:
        """Whether neither the request nor its protocol limits the new tokens."""
        return self.options.max_tokens is None and self.options.default_max_tokens is None

    def max_tokens(self, prompt: Prompt, affordable: int = sys.maxsize) -> int:
        """Checks a prompt, and gives its limit on new tokens.

        That of an open-ended request is at most `affordable`.
        """
        options, model = self.options, self.model
        if self.prompt_logprob_spec and prompt.embeddings is not None:
            raise RequestError(
                prompt.field, "embeddings have no tokens whose logprobs could be given"
            )
        length, rows = len(prompt.ids), options.prompt_id_rows
        if rows is not None and len(rows) != (scored := max(0, length - options.first_scored)):
            raise RequestError(
                "prompt_id_rows", f"it has {len(rows)} rows, and {scored} tokens are scored"
            )
        if options.first_routed is not None:
            _within("first_routed", options.first_routed, 0, length)
        wanted = options.max_tokens
        if wanted is None:
            room = model.longest - len(prompt.ids)
            configured = model.defaults.get("max_new_tokens") if options.model_defaults else None
            default = options.default_max_tokens or min(configured or room, affordable)
            # With no room left, only a request that scores its prompt has anything to do.
            wanted = max(min(default, room), 0 if self.prompt_logprob_spec else 1)
        check_length(model, prompt, wanted)
        _within("min_tokens", options.min_tokens, 0, wanted)
        return wanted

    def reply_values(self, prompt: Prompt, max_tokens: int) -> int:
        """How many numbers the reply can come to."""
        scored = (
            max(0, len(prompt.ids) - self.options.first_scored) if self.prompt_logprob_spec else 0
        )
        states = len(self.state_positions(prompt, max_tokens)) * self.model.program.hidden_size
        values = (
            scored * _values(self.prompt_logprob_spec)
            + max_tokens * _values(self.logprob_spec)
            + states
        )
        if (first := self.options.first_routed) is not None:
            values += (len(prompt.ids) + max_tokens - first) * self.model.program.routes_per_token
        return self.width * values

    def state_positions(self, prompt: Prompt, max_tokens: int) -> range:
        if not self.options.hidden_states:
            return range(0)
        first = len(prompt.ids) - 1 if self.options.hidden_states == "last" else 0
        return range(first, len(prompt.ids) + max(0, max_tokens - 1))

    def transcript(self, prompt: Prompt) -> OutputText:
        options = self.options
        return OutputText(
            self.model.vocabulary,
            prompt.ids if prompt.embeddings is None else (),
            self._stops,
            self._hidden,
            options.include_stop_str_in_output,
            options.show_stop_token,
            options.layout,
        )


def _values(logprob_spec: LogprobSpec | None) -> int:
    return 1 + logprob_spec.top + logprob_spec.chosen_count if logprob_spec else 1
