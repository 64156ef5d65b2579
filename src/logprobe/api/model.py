"""`logprobe.Model`: a model in the caller's own process, or on a server."""

import gc
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, Self, TypedDict, TypeVar, Unpack, overload

import numpy as np

from logprobe.api import questions
from logprobe.api.comparison import Comparer, Comparison
from logprobe.api.inputs import answered, as_input, as_messages, holds_messages, is_batch, plain
from logprobe.api.opening import Answerer, open_models
from logprobe.api.results import (
    Choice,
    ConversationScore,
    Generation,
    Normalization,
    Perplexity,
    Score,
    Word,
    decide,
)
from logprobe.api.runtime import GenerateOptions, LoadOptions, Work, complete
from logprobe.api.runtime.work import numbered
from logprobe.backends.hardware import BackendName
from logprobe.errors import RequestError
from logprobe.program.arrays import Floats
from logprobe.service.continuations import ONE_TOKEN_WARNING, border_warning, is_odd_border
from logprobe.service.settings import Quantization

Result = TypeVar("Result")
One = str | Sequence[int]
Many = Iterable[One]
Messages = Sequence[Mapping[str, Any]]
Conversation = str | Messages


class TemplateOptions(TypedDict, total=False):
    """The keywords that go to the chat template."""

    tools: Sequence[Mapping[str, Any]] | None
    chat_template_kwargs: Mapping[str, Any] | None


class ScoreOptions(TemplateOptions, total=False):
    entropy: bool
    ranks: bool


class Model:
    """A model from the hub, a folder or a GGUF file, or that of a server at a URL.

    Each method takes one input and returns one result, or takes a list and returns a list. An
    input is a text or a list of token ids. A bad one raises `RequestError`, and unless the model is
    a server's, it does so before any is computed. Several threads can call one model.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        dtype: Literal["auto", "float32", "bfloat16", "float16", "half"] = "auto",
        quantization: Quantization | None = None,
        revision: str | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        chat_template: str | None = None,
        max_model_len: int | None = None,
        threads: int | None = None,
        backend: BackendName = "auto",
        device: str | None = None,
        tensor_parallel_size: int = 1,
        gpu_memory_utilization: float = 0.9,
        enforce_eager: bool = False,
        kv_cache_tokens: int | None = None,
        progress: bool = True,
        name: str | None = None,
        api_key: str | None = None,
    ) -> None:
        options = LoadOptions(
            dtype=dtype,
            quantization=quantization,
            revision=revision,
            tokenizer=tokenizer,
            chat_template=chat_template,
            max_model_len=max_model_len,
            threads=threads,
            backend=backend,
            device=device,
            tensor_parallel_size=tensor_parallel_size,
            gpu_memory_utilization=gpu_memory_utilization,
            enforce_eager=enforce_eager,
            kv_cache_tokens=kv_cache_tokens,
        )
        model, settings = options.settings(source, name)
        self._opened: Answerer | None = open_models([model], settings, api_key)[0]
        self._progress = progress

    @property
    def _answerer(self) -> Answerer:
        if self._opened is None:
            raise RequestError(None, "the model is closed")
        self._opened.check_health()
        return self._opened

    def close(self) -> None:
        """Frees its threads and memory."""
        if self._opened:
            self._opened.close()
        self._opened = None
        gc.collect()  # The engine's parts refer to each other.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if self._opened is None:
            return "Model(closed)"
        facts = self._opened.facts()
        return f"Model({facts.name!r}, {facts.description})"

    @overload
    def score(  # type: ignore[overload-overlap]
        self, text: Messages, *, top_logprobs: int = 0, **options: Unpack[ScoreOptions]
    ) -> ConversationScore: ...
    @overload
    def score(  # type: ignore[overload-overlap]
        self,
        text: One | Messages,
        continuation: One | None = None,
        *,
        top_logprobs: int = 0,
        separator: str | None = None,
        bos: bool = False,
        **options: Unpack[ScoreOptions],
    ) -> Score: ...
    @overload
    def score(
        self,
        text: One | Messages | Iterable[One | Messages],
        continuation: One | Many | None = None,
        *,
        top_logprobs: int = 0,
        separator: str | None = None,
        bos: bool = False,
        **options: Unpack[ScoreOptions],
    ) -> list[Score]: ...
    def score(
        self,
        text: Any,
        continuation: Any = None,
        *,
        top_logprobs: int = 0,
        separator: str | None = None,
        bos: bool = False,
        **options: Unpack[ScoreOptions],
    ) -> Any:
        """Scores a text, the assistant's turns of a conversation, or a continuation after either.

        One text goes with each of several continuations, and the other way round. `separator`
        stands between the two, once, and is scored with the continuation. With `bos`, a text's
        first token is scored too.
        """
        answerer = self._answerer
        wanted = _only(ScoreOptions, options, top_logprobs=top_logprobs)
        if continuation is None:
            if separator is not None:
                raise RequestError("separator", "it needs a continuation")
            return self._each(lambda one: _whole(answerer, one, wanted, bos=bos), text)
        if bos:
            raise RequestError("bos", "a continuation's first token is always scored")

        def plan(context: Any, ending: Any) -> Work[Score]:
            question = questions.Continuations(
                context=context,
                continuation=as_input(ending, "continuation"),
                separator=separator,
                **wanted,
            )
            return self._continuations(question).then(lambda scores: scores[0])

        return self._each(plan, text, continuation)

    @overload
    def choose(  # type: ignore[overload-overlap]
        self,
        context: One | Messages,
        choices: Many,
        *,
        normalize: Normalization | None = None,
        separator: str | None = None,
        **options: Unpack[TemplateOptions],
    ) -> Choice: ...
    @overload
    def choose(
        self,
        context: Iterable[One | Messages],
        choices: Iterable[str] | Iterable[Many],
        *,
        normalize: Normalization | None = None,
        separator: str | None = None,
        **options: Unpack[TemplateOptions],
    ) -> list[Choice]: ...
    def choose(
        self,
        context: Any,
        choices: Any,
        *,
        normalize: Normalization | None = None,
        separator: str | None = None,
        **options: Unpack[TemplateOptions],
    ) -> Any:
        """Picks the likeliest continuation, by its logprob or by that per token or character.

        Several contexts take a list of choices each, or share one list of texts. After a
        conversation, a choice is how the answer begins. `separator` is as in `score`.
        """
        if normalize not in (None, "tokens", "characters"):
            raise RequestError("normalize", "must be tokens, characters or None")
        wanted = _only(TemplateOptions, options, separator=separator)

        def plan(one: Any, own: Any) -> Work[Choice]:
            question = questions.Continuations(context=one, choices=own, **wanted)
            work = self._continuations(question)
            return work.then(partial(decide, question.choices or [], normalize=normalize))

        context, choices = plain(context), plain(choices)
        if is_batch(context) and is_batch(choices) and not any(isinstance(c, str) for c in choices):
            return self._each(plan, context, choices)
        return self._each(lambda one: plan(one, choices), context)

    def preference(
        self, prompt: Any, chosen: Any, rejected: Any, **options: Unpack[TemplateOptions]
    ) -> Any:
        """Scores two whole answers as DPO does, and gives a `Choice` between them.

        Each of the three is a text or messages. The prompt is None if both answers begin with it.
        """
        wanted = _only(TemplateOptions, options)

        def plan(one: Any, *answers: Any) -> Work[Choice]:
            question = questions.Answers(prompt=one, answers=list(answers), **wanted)
            return self._answerer.plan(question).then(partial(decide, answers))

        return self._each(plan, prompt, chosen, rejected)

    @overload
    def perplexity(  # type: ignore[overload-overlap]
        self,
        text: One,
        *,
        window: int | None = None,
        stride: int | None = None,
        bos: bool = False,
        rolling: bool = False,
    ) -> Perplexity: ...
    @overload
    def perplexity(
        self,
        text: Many,
        *,
        window: int | None = None,
        stride: int | None = None,
        bos: bool = False,
        rolling: bool = False,
    ) -> list[Perplexity]: ...
    def perplexity(
        self,
        text: Any,
        *,
        window: int | None = None,
        stride: int | None = None,
        bos: bool = False,
        rolling: bool = False,
    ) -> Any:
        """Scores a text of any length in windows of tokens that begin `stride` apart.

        By default a window is the model's context, and the stride is half a window. With `bos` the
        first token is scored too. With `rolling`, tokens and windows are those of lm-eval.
        """
        windows = {"windowed": True, "window": window, "stride": stride, "rolling": rolling}
        return self._each(
            lambda one: _whole(self._answerer, as_input(one, "text"), {}, bos=bos, **windows), text
        )

    def words(
        self,
        text: Any,
        *,
        split: bool = False,
        bos: bool = False,
        boundary_correction: bool = False,
        window: int | None = None,
        stride: int | None = None,
    ) -> Any:
        """Gives a list with a `Word` and its surprisal for each word of a text.

        With `split`, an input is a list of words. `boundary_correction` counts the probability of
        a space with the word before it.
        """

        def plan(one: Any) -> Work[list[Word]]:
            if isinstance(one, str) == split:
                raise RequestError("split", "it goes with a list of words, and only with one")
            question = questions.Words(
                text=one,
                bos=bos,
                boundary_correction=boundary_correction,
                window=window,
                stride=stride,
            )
            return self._answerer.plan(question)

        if split and is_batch(text := plain(text)) and any(isinstance(w, str) for w in text):
            return complete([plan(text)], self._progress)[0]
        return self._each(plan, text)

    def compare(
        self,
        other: "Model",
        texts: One | Messages | Iterable[One | Messages],
        *,
        window: int | None = None,
        stride: int | None = None,
        bos: bool = False,
        **options: Unpack[TemplateOptions],
    ) -> Comparison:
        """Takes the exact KL(self || other) at every token of some texts, and sums it up.

        A text is scored as in `perplexity`, and a conversation as in `score`.
        """
        if not isinstance(other, Model):
            raise RequestError("other", f"must be a Model, and is {other!r:.60}")
        first, second = self._answerer, answerer_of(other)
        both, wanted, comparer = first.against(second), _only(TemplateOptions, options), Comparer()

        def plan(one: Any) -> Work[Score]:
            windowed = not holds_messages(one := plain(one))
            return _whole(
                both, one, wanted, bos=bos, windowed=windowed, window=window, stride=stride
            )

        found = self._each(plan, texts)
        scores = found if isinstance(found, list) else [found]
        for number, score in enumerate(scores):
            comparer.add(comparer.tally(number, score))
        names = (each.facts("generate").name for each in (first, second))
        if (comparison := comparer.result(next(names), next(names), scores)) is None:
            raise RequestError("texts", "they have no token to score")
        return comparison

    def distribution(self, context: Any, **options: Unpack[TemplateOptions]) -> Floats:
        """Gives the logprob of every token of the vocabulary, after a text or a conversation.

        Several contexts give a row each.
        """
        wanted = _only(TemplateOptions, options)
        return self._table(lambda one: questions.NextToken(context=one, **wanted), context)

    def embed(
        self,
        text: One | Many,
        *,
        normalize: bool | None = None,
        truncate: bool = False,
        prompt_name: str | None = None,
    ) -> Floats:
        """Gives an embedding model's vector for a text, or a row for each of several.

        It has unit length unless `normalize`, or else the model's own files, say otherwise.
        """
        ask = partial(
            questions.Embedding, normalize=normalize, truncate=truncate, prompt_name=prompt_name
        )
        return self._table(lambda one: ask(text=one), text)

    def tokenize(self, text: str | Iterable[str], *, add_special_tokens: bool = True) -> Any:
        """Gives the ids that a text is scored as."""
        ask = partial(questions.Tokenize, add_special_tokens=add_special_tokens)
        return self._each(lambda one: self._answerer.plan(ask(text=one)), text)

    def detokenize(self, ids: Sequence[int] | Iterable[Sequence[int]]) -> Any:
        """Gives the text of ids, special tokens included."""
        return self._each(lambda one: self._answerer.plan(questions.Detokenize(ids=one)), ids)

    def render(
        self,
        messages: Conversation | Iterable[Conversation],
        *,
        add_generation_prompt: bool | None = None,
        **options: Unpack[TemplateOptions],
    ) -> Any:
        """Puts a conversation in the chat template. It opens an answer unless it ends in one."""
        wanted = _only(TemplateOptions, options, add_generation_prompt=add_generation_prompt)
        return self._each(
            lambda one: self._answerer.plan(questions.Render(messages=one, **wanted)), messages
        )

    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: One, *, n: None = None, **sampling: Unpack[GenerateOptions]
    ) -> Generation: ...
    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: One, *, n: int, **sampling: Unpack[GenerateOptions]
    ) -> list[Generation]: ...
    @overload
    def generate(
        self, prompt: Many, *, n: None = None, **sampling: Unpack[GenerateOptions]
    ) -> list[Generation]: ...
    @overload
    def generate(
        self, prompt: Many, *, n: int, **sampling: Unpack[GenerateOptions]
    ) -> list[list[Generation]]: ...
    def generate(
        self, prompt: Any, *, n: int | None = None, **sampling: Unpack[GenerateOptions]
    ) -> Any:
        """Continues a prompt. With `n`, a prompt's result is a list of that many samples.

        It takes the server's sampling options, such as max_tokens (256 by default), temperature,
        top_p, seed, stop and logit_bias. It also takes json_schema, regex, top_logprobs, entropy
        and ranks.
        """
        return self._sample(lambda one: as_input(one, "prompt"), prompt, n, sampling)

    @overload
    def chat(  # type: ignore[overload-overlap]
        self,
        messages: Conversation,
        *,
        n: None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **sampling: Unpack[GenerateOptions],
    ) -> Generation: ...
    @overload
    def chat(  # type: ignore[overload-overlap]
        self,
        messages: Conversation,
        *,
        n: int,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **sampling: Unpack[GenerateOptions],
    ) -> list[Generation]: ...
    @overload
    def chat(
        self,
        messages: Iterable[Conversation],
        *,
        n: None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **sampling: Unpack[GenerateOptions],
    ) -> list[Generation]: ...
    @overload
    def chat(
        self,
        messages: Iterable[Conversation],
        *,
        n: int,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **sampling: Unpack[GenerateOptions],
    ) -> list[list[Generation]]: ...
    def chat(
        self,
        messages: Any,
        *,
        n: int | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **sampling: Unpack[GenerateOptions],
    ) -> Any:
        """Answers a conversation, or a text from the user, with the options of `generate`."""
        return self._sample(as_messages, messages, n, sampling, chat_template_kwargs)

    @overload
    def reward(  # type: ignore[overload-overlap]
        self, prompt: Conversation | One, response: str | None = None, *, truncate: bool = False
    ) -> float | Floats: ...
    @overload
    def reward(
        self,
        prompt: Conversation | Iterable[Conversation | One],
        response: str | Iterable[str] | None = None,
        *,
        truncate: bool = False,
    ) -> Floats: ...
    def reward(self, prompt: Any, response: Any = None, *, truncate: bool = False) -> Any:
        """A reward model's raw output for a conversation, a prompt and its response, or a text.

        It is a float for one input and an array for several. A head with several outputs adds an
        axis, which NaN fills out where inputs have different numbers of steps. `truncate` shortens
        an input to the model's context: a decoder's at its start, and an encoder's at its end.
        """

        def plan(one: Any, *answer: Any) -> Work[Floats]:
            text = answered(plain(one), answer[0]) if answer else one
            return self._answerer.plan(questions.Reward(text=text, truncate=truncate))

        found = self._each(plan, prompt, *([] if response is None else [response]))
        rows = found if isinstance(found, list) else [found]
        table = np.full((len(rows), max(map(len, rows), default=1)), np.nan, np.float32)
        for row, values in zip(table, rows, strict=True):
            row[: len(values)] = values
        if self._answerer.facts("score").has_one_output:
            return table[:, 0] if rows is found else float(table[0, 0])
        return table if rows is found else table[0]

    def _continuations(self, question: questions.Continuations) -> Work[list[Score]]:
        endings: Sequence[object] = question.choices or [question.continuation or ""]
        if question.separator is None and any(is_odd_border(question.context, e) for e in endings):
            self._answerer.warn_once(border_warning("separator="))
        return self._answerer.plan(question)

    def _sample(
        self,
        read: Callable[[Any], Any],
        source: Any,
        n: int | None,
        sampling: GenerateOptions,
        variables: Mapping[str, Any] | None = None,
    ) -> Any:
        answerer, count = self._answerer, 1 if n is None else n
        answerer.check(questions.Samples(n=count, options=sampling))

        def plan(one: Any) -> Work[Any]:
            question = questions.Samples(
                prompt=read(one), n=count, options=sampling, chat_template_kwargs=variables
            )
            work = answerer.plan(question)
            return work.then(lambda samples: samples[0]) if n is None else work

        return self._each(plan, source)

    def _table(self, ask: Callable[[Any], questions.Question[Floats]], given: Any) -> Floats:
        return np.asarray(self._each(lambda one: self._answerer.plan(ask(one)), given), np.float32)

    def _each(self, plan: Callable[..., Work[Result]], *given: Any) -> Result | list[Result]:
        """Plans one item, or those of the lists among the arguments side by side."""
        arguments = [plain(argument) for argument in given]
        sizes = [len(argument) for argument in arguments if is_batch(argument)]
        if not sizes:
            return complete([plan(*arguments)], self._progress)[0]
        if len(set(sizes)) > 1:
            raise RequestError(None, f"the two lists have {sizes[0]} and {sizes[1]} items")
        columns = [each if is_batch(each) else [each] * sizes[0] for each in arguments]
        works = []
        for number, item in enumerate(zip(*columns, strict=True)):
            try:
                works.append(plan(*item))
            except RequestError as error:
                raise numbered(error, number) from None
        return complete(works, self._progress, is_list=True)


def _only(known: type[Any], options: Mapping[str, Any], **more: Any) -> dict[str, Any]:
    """Refuses keywords that a method does not have, as Python would, and adds `more`."""
    if unknown := options.keys() - known.__optional_keys__:
        raise TypeError(f"there is no keyword argument {min(unknown)!r}")
    return {**options, **more}


def _whole(answerer: Answerer, one: Any, options: dict[str, Any], **for_text: Any) -> Work[Any]:
    """Plans the score of a text or a conversation."""
    if holds_messages(one := plain(one)):
        if misplaced := next((name for name, value in for_text.items() if value), None):
            raise RequestError(misplaced, "it goes with a text, and not with messages")
        return answerer.plan(questions.Turns(messages=one, **options))

    def noting_empty(score: Score) -> Score:
        if not score.token_count:
            answerer.warn_once(ONE_TOKEN_WARNING)
        return score

    return answerer.plan(questions.Text(text=one, **options, **for_text)).then(noting_empty)


def answerer_of(model: Model) -> Answerer:
    """Gives what is behind a `Model`, to an integration that a user hands one to."""
    return model._answerer  # noqa: SLF001 (A method would become part of the public surface.)
