"""POST /v1/completions"""

from collections import deque
from collections.abc import Iterator

from logprobe.engine import Update
from logprobe.errors import RequestError
from logprobe.server.dialects.openai.envelope import Envelope
from logprobe.server.dialects.openai.errors import OPENAI
from logprobe.server.dialects.openai.fields import TextFields
from logprobe.server.dialects.openai.logprobs import CompletionLogprobs, id_name, prompt_logprobs
from logprobe.server.http.context import Call
from logprobe.server.http.replies import PendingReply
from logprobe.server.http.routing import Router
from logprobe.server.http.schemas import IdLists, Ids, Inputs, Json, Texts, as_list
from logprobe.service.loading.model import ServedModel
from logprobe.service.prompts import Prompt, as_batch, embedded_prompt, make_prompt

router = Router("OpenAI and vLLM", OPENAI)
_DEFAULT_MAX_TOKENS = 16


class CompletionBody(TextFields):
    prompt: Inputs | None = None
    prompt_token_ids: Ids | IdLists | None = None  # FastDeploy's. They take the prompt's place.
    prompt_embeds: str | Texts = []
    suffix: str | None = None
    add_special_tokens: bool = True
    logprobs: int | None = None

    def prompts(self, model: ServedModel) -> Iterator[Prompt]:
        if self.prompt_embeds and self.echo:
            raise RequestError(
                "echo", "it cannot be combined with prompt_embeds, which have no text"
            )
        field = "prompt_token_ids" if self.prompt_token_ids else "prompt"
        given = self.prompt_token_ids or self.prompt
        if not (given or any(as_list(self.prompt_embeds))):
            raise RequestError("prompt", "must not be empty")
        truncation = self.truncation(model, _DEFAULT_MAX_TOKENS)
        # Each is let go once it is decoded, since the text is nearly as large as its rows.
        encoded, self.prompt_embeds = deque(filter(None, as_list(self.prompt_embeds))), []
        while encoded:
            yield embedded_prompt(model, "prompt_embeds", encoded.popleft()).truncated(*truncation)
        for value in as_batch(given) if given else ():
            yield make_prompt(
                model, field, value, self.add_special_tokens, *truncation, echoed=self.echo
            )


class Completion(Envelope):
    prefix = "cmpl-"
    kind = chunk_kind = "text_completion"

    def __init__(self, call: Call, body: CompletionBody) -> None:
        model = body.served(call, "generate")
        if body.suffix is not None:
            raise RequestError("suffix", "is not supported")
        if body.new_tokens == 0 and not body.echo and body.prompt_logprobs is None:
            raise RequestError("max_tokens", "0 needs echo or prompt_logprobs")
        echoed = body.logprobs if body.echo else None
        self._listed = body.prompt_logprobs
        if self._listed is None and not body.stream:
            self._listed = echoed
        # One set of scores serves the echo and the list; -1 is the largest.
        tops = [top for top in (echoed, self._listed) if top is not None]
        prompts = call.service.gather(body.prompts(model))
        options = body.text_options(
            call,
            model,
            prompts[0],
            default_max_tokens=_DEFAULT_MAX_TOKENS,
            logprobs=body.logprobs,
            prompt_logprobs=max(tops, key=lambda top: (top < 0, top), default=None),
            ranks=self._listed is not None,
        )
        super().__init__(call, body, model, prompts, options, body.routes_for_sglang(model))
        self._body = body
        self._name = id_name if body.tokens_as_ids(call) else model.vocabulary.keys.__getitem__
        self._echoed: dict[int, int] = {}  # The length of each choice's echo.
        self._echo: tuple[Prompt, str, list[int]] | None = None  # A prompt's samples share it.

    def choice(self, update: Update, first: bool) -> Json:
        body, prompt, text = self._body, self.prompts[update.index // self.options.n], update.text
        logprobs = None if body.logprobs is None else CompletionLogprobs(self._name, body.logprobs)
        if body.echo and first:
            if self._echo is None or self._echo[0] is not prompt:
                self._echo = prompt, *prompt.echo(self.model)
            _, echo, offsets = self._echo
            text, self._echoed[update.index] = echo + text, len(echo)
            if logprobs and update.prompt_scores is not None:
                scored = len(update.prompt_scores) + 1  # All, unless it was aborted.
                logprobs.add(prompt.ids[:scored], offsets[:scored], update.prompt_scores)
        if logprobs and update.scores is not None:
            shift = self._echoed.get(update.index, 0)
            offsets = [shift + offset for offset in update.offsets]
            logprobs.add(update.token_ids, offsets, update.scores, body.logprob_token_ids)

        with_prompt = body.return_token_ids and first and prompt.embeddings is None
        choice = {
            "index": update.index,
            "text": text,
            "logprobs": logprobs.lists() if logprobs else None,
            "finish_reason": update.finish_reason,
            "stop_reason": self.stop_reason(update),
            "token_ids": update.token_ids if body.return_token_ids else None,
            "prompt_token_ids": prompt.ids if with_prompt else None,
        }
        if self._listed is not None and update.prompt_scores is not None:
            listed = prompt_logprobs(
                self.model.vocabulary, prompt.ids, update.prompt_scores, self._listed
            )
            return choice | {"prompt_logprobs": listed}
        return choice if body.stream else choice | {"prompt_logprobs": None}


@router.post(
    "/v1/completions",
    body=CompletionBody,
    example={"prompt": "Ice is cold", "echo": True, "max_tokens": 0, "logprobs": 1},
)
def completions(call: Call, body: CompletionBody) -> PendingReply:
    """Continue or score prompts."""
    return Completion(call, body).start()
