"""The loaded models and their engine. Every dialect and command comes in through here."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from logprobe.backends.choice import open_backend
from logprobe.backends.protocol import Backend
from logprobe.engine import Request, Update
from logprobe.errors import BusyError, EngineError, ModelError, NotFoundError, RequestError
from logprobe.models.heads import Task
from logprobe.service import pooling
from logprobe.service.checked_options import CheckedOptions
from logprobe.service.comparison import Contender, TwoPasses
from logprobe.service.job import Job
from logprobe.service.limits import at_most, over_limit
from logprobe.service.loading.loader import load_model
from logprobe.service.loading.model import ServedModel
from logprobe.service.loading.starting import start_engine
from logprobe.service.options import Options
from logprobe.service.prompts import Prompt, check_length
from logprobe.service.requests import build_request, fit_reply, sample_requests
from logprobe.service.search import BeamSearch, BestOf
from logprobe.service.settings import ModelSettings, Settings

log = logging.getLogger(__name__)
# A request with more kinds of options than this does not hold all their compiled grammars.
_KEPT_GRAMMARS = 8
_KINDS: dict[Task, str] = {
    "generate": "generates text: use /v1/completions or /v1/chat/completions",
    "score": "is a reward model or classifier: use /v1/reward, /classify, /score or /pooling",
    "embed": "is an embedding model: use /v1/embeddings",
}


@dataclass(frozen=True)
class Load:
    running: int
    waiting: int
    used_tokens: int
    capacity: int

    @property
    def usage(self) -> float:
        return self.used_tokens / self.capacity


class Service:
    """Loads models, checks requests against the limits, and starts them as jobs."""

    def __init__(
        self, models: Sequence[ModelSettings], settings: Settings, backend: Backend | None = None
    ) -> None:
        self.settings = settings
        names = [name for model in models for name in model.served_names]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ModelError(f"two models are named {twice}: give one of them `,name=OTHER`")
        self.backend = backend or open_backend(settings.hardware)
        self.step_tokens = settings.max_num_batched_tokens or self.backend.step_tokens
        try:
            loaded = [load_model(model, self.backend, settings.limits) for model in models]
            self.engine, self.models = start_engine(
                loaded, self.backend, settings, self.step_tokens
            )
        except BaseException:
            self.backend.close()
            raise
        self.adapters: dict[str, ServedModel] = {}  # Replaced, never changed in place.
        # With its model's id, and the name of each prompt if it has any.
        self._jobs: dict[Job, tuple[int, Sequence[str]]] = {}
        self._names: set[str] = set()
        self._lock = threading.Lock()

    def close(self) -> None:
        self.engine.close()
        self.backend.close()

    def diagnose(self) -> EngineError | None:
        """Returns why the engine works no more, if so, and fails a stalled engine's jobs."""
        engine, limit = self.engine, self.settings.limits.max_step_time
        problem, since = self.backend.failure(), engine.busy_since
        if since is not None and time.monotonic() - since > limit:
            problem = f"the engine has stalled: a step has taken over {limit:g} s (--max-step-time)"
        if problem and not engine.failure:
            log.error("%s", problem)
            engine.give_up(failure := EngineError(None, problem))
            with self._lock:
                jobs = list(self._jobs)
            for job in jobs:
                job.fail(failure)
        return engine.failure

    def model(self, name: str | None, *tasks: Task) -> ServedModel:
        """The model of that name, or else the first that can do one of the tasks, in order."""
        candidates = [
            model for model in (*self.models, *self.adapters.values()) if name in model.names
        ]
        if not candidates and name and ":" in name:  # SGLang's clients write BASE:ADAPTER.
            candidates = [
                view
                for own, view in self.adapters.items()
                if name in (f"{base}:{own}" for base in self.models[view.model_id].names)
                or name == f"default:{own}"
            ]
        if not candidates and name not in (None, "", "default"):
            served = ", ".join([*(model.name for model in self.models), *self.adapters])
            raise NotFoundError(
                "model", f"the model `{name}` does not exist; this server has {served}"
            )
        candidates = candidates or self.models
        for task in tasks or _KINDS:
            if found := next((model for model in candidates if model.head.task == task), None):
                return found
        raise RequestError("model", f"{candidates[0].name} {_KINDS[candidates[0].head.task]}")

    def gather(self, prompts: Iterable[Prompt]) -> list[Prompt]:
        """Makes a request's prompts one by one, and stops as soon as they are over a limit."""
        limits, gathered, tokens = self.settings.limits, list[Prompt](), 0
        for prompt in prompts:
            gathered.append(prompt)
            tokens += len(prompt.ids)
            if len(gathered) > limits.max_prompts:
                raise over_limit(prompt.field, "prompts", limits.max_prompts, "max-prompts")
            if tokens > (most := limits.max_request_tokens):
                raise over_limit(prompt.field, "tokens", most, "max-request-tokens")
        return gathered

    def generate(
        self,
        model: ServedModel | Sequence[ServedModel],
        items: Sequence[tuple[Prompt, Options]],
        names: Sequence[str] = (),
        exclusive: bool = True,
    ) -> Job:
        """Starts a job that scores or continues prompts.

        Choices are numbered by prompt, then by sample. `model` may be a view for each prompt, to
        mix the adapters of one model. `names` let `abort` find each prompt. If `exclusive`, a name
        in use is refused.
        """
        return self.generate_checked(self._checked(model, items), names, exclusive)

    def _checked(
        self, model: ServedModel | Sequence[ServedModel], items: Sequence[tuple[Prompt, Options]]
    ) -> list[tuple[Prompt, CheckedOptions]]:
        self._check_batch([prompt for prompt, _ in items])
        views = [model] * len(items) if isinstance(model, ServedModel) else model
        known: dict[tuple[int, int], CheckedOptions] = {}
        pairs, entries, most = [], 0, self.settings.limits.max_request_tokens
        for view, (prompt, options) in zip(views, items, strict=True):
            if (key := (id(view), id(options))) not in known:
                # Each set of options copies its lists, and an item takes the room of three tokens.
                if (entries := entries + options.entries) * 3 > most:
                    raise over_limit(
                        "sampling_params",
                        "stops and biases of all prompts",
                        most,
                        "max-request-tokens",
                    )
                known[key] = CheckedOptions(
                    view, self.settings, options, len(known) < _KEPT_GRAMMARS
                )
            pairs.append((prompt, known[key]))
        return pairs

    def generate_checked(
        self,
        pairs: Sequence[tuple[Prompt, CheckedOptions]],
        names: Sequence[str] = (),
        exclusive: bool = True,
    ) -> Job:
        """Starts what `generate` does, for a caller that uses checked options for many jobs."""
        most = self.settings.limits.max_request_tokens
        fitted, values = fit_reply(pairs, self.settings.limits.max_reply_values)
        sequences = sum(checked.width for _, checked in pairs)
        at_most("n", sequences, self.settings.limits.max_n, "max-n")
        # Samples share their prompt, but each beam has its own copy. A copy costs a fifth as much.
        copied = sum(r.width * len(p.ids) for p, r in pairs if r.options.use_beam_search)
        if copied // 5 > most:
            raise over_limit("use_beam_search", "tokens of all beams", most, "max-request-tokens")
        self._check_room(sequences)
        self._check_reply(values)

        job = Job(self.engine, sum(checked.options.n for _, checked in pairs), self._forget)
        job.stats.most_values = values
        groups: dict[int, Sequence[Request]] = {}
        index = 0
        for number, (prompt, checked, max_tokens) in enumerate(fitted):
            if checked.options.use_beam_search:
                groups[number] = BeamSearch(job, checked, index, number).start(prompt, max_tokens)
            elif checked.width > checked.options.n:
                groups[number] = BestOf(job, checked, index).start(prompt, max_tokens)
            else:
                groups[number] = sample_requests(checked, prompt, max_tokens, index, job.deliver)
            index += checked.options.n
        job.stats.prompt_tokens = sum(len(prompt.ids) for prompt, _ in pairs)
        return self._start(job, pairs[0][1].model, groups, names, exclusive)

    def compare(
        self, model: ServedModel, other: Contender, items: Sequence[tuple[Prompt, Options]]
    ) -> Job:
        """Starts a job that scores prompts with two models, and gives KL(model || other)."""
        pairs = self._checked(model, items)
        _, values = fit_reply(pairs, self.settings.limits.max_reply_values)
        self._check_room(len(pairs))
        self._check_reply(2 * values)
        job = Job(self.engine, len(pairs), self._forget)
        comparison = TwoPasses(job, Contender(self.engine, model), other, pairs)
        job.stats.most_values = 2 * values + comparison.held_values
        job.stats.prompt_tokens = sum(len(prompt.ids) for prompt, _ in pairs)
        return self._start(job, model, comparison.start(), ())

    def pool(
        self,
        model: ServedModel,
        prompts: Sequence[Prompt],
        *,
        each_token: bool = False,
        priority: int = 0,
        salt: str | None = None,
        names: Sequence[str] = (),
    ) -> Job:
        """Starts a job that computes rewards, classes or embeddings.

        Each update's `states` has the head's output at the positions that it reads.
        """
        self._check_batch(prompts)
        self._check_room(len(prompts))
        job = Job(self.engine, len(prompts), self._forget)

        def deliver(update: Update) -> None:
            job.deliver(pooling.normalized(model, update))

        requests = []
        for index, prompt in enumerate(prompts):
            check_length(model, prompt, 0)
            request = build_request(model, prompt, deliver, priority, salt)
            request.index, request.through_head = index, True
            request.state_positions = pooling.positions(model, prompt, each_token)
            request.mean_of_states = model.head.pooling == "mean" and not each_token
            requests.append(request)
        rows = sum(
            len(r.state_positions) if each_token or pooling.has_rows(model) else 1 for r in requests
        )
        job.stats.most_values = rows * model.output_size
        self._check_reply(job.stats.most_values)
        job.stats.prompt_tokens = sum(len(prompt.ids) for prompt in prompts)
        return self._start(job, model, {request.index: [request] for request in requests}, names)

    def _check_batch(self, prompts: Sequence[Prompt]) -> None:
        if not prompts:
            raise RequestError(None, "the request has no input")
        self.gather(prompts)
        for prompt in prompts if self.settings.log_prompts else ():
            log.info("prompt: %.2000r", prompt.source[0] if prompt.source else prompt.ids[:2000])

    def _check_room(self, sequences: int) -> None:
        """Refuses a request while too many sequences are under way.

        A small request is never turned away for the size of the others.
        """
        limits, queued = self.settings.limits, self.engine.sequences_under_way
        most = limits.max_queued_sequences
        if queued and sequences > most // limits.max_queued_requests and queued + sequences > most:
            raise BusyError(
                None, f"{queued} of {most} sequences are under way (--max-queued-sequences)"
            )

    def _check_reply(self, values: int) -> None:
        if values > (limit := self.settings.limits.max_reply_values):
            raise RequestError(
                None,
                f"the reply could hold {values} values, over the limit of {limit} "
                "(--max-reply-values): ask for fewer logprobs, tokens or prompts",
            )

    def _start(
        self,
        job: Job,
        model: ServedModel,
        groups: dict[int, Sequence[Request]],
        names: Sequence[str],
        exclusive: bool = True,
    ) -> Job:
        job.stats.model = model.name
        with self._lock:
            if exclusive and (len(set(names)) < len(names) or not self._names.isdisjoint(names)):
                raise RequestError("request_id", "this id is occupied by a running request")
            self._jobs[job] = model.model_id, names
            self._names.update(names)
        try:
            job.launch(groups)
        except BaseException:
            self._forget(job)
            raise
        return job

    def _forget(self, job: Job) -> None:
        with self._lock:
            self._names.difference_update(self._jobs.pop(job, (0, ()))[1])

    def abort(
        self, matches: Callable[[str], bool] | None = None, model: ServedModel | None = None
    ) -> int:
        """Ends the prompts whose names match, or a model's, or all. Returns the jobs touched."""
        with self._lock:
            jobs = list(self._jobs.items())
        touched = 0
        for job, (model_id, names) in jobs:
            numbers = matches and [number for number, name in enumerate(names) if matches(name)]
            if numbers != [] and (model is None or model.model_id == model_id):
                job.abort(numbers)
                touched += 1
        return touched

    def version(self, model: ServedModel) -> str:
        return self.engine.version(model.model_id)

    def fingerprint(self, model: ServedModel) -> str:
        return self.engine.fingerprint(model.model_id, model.adapter)

    def load(self, model: ServedModel | None = None) -> Load:
        """Counts the sequences and the cached tokens of one model, or of all."""
        now = self.engine.occupancy(model.model_id if model else None)
        block_bytes, size = (model or self.models[0]).block_bytes, self.backend.block_tokens
        return Load(
            running=now.running,
            waiting=now.waiting,
            used_tokens=now.held_bytes // block_bytes * size,
            capacity=now.budget_bytes // block_bytes * size,
        )

    def adapters_in_use(self) -> tuple[list[str], list[str]]:
        """Names the adapters with sequences that have had a step, and those with some that wait."""
        used = self.engine.adapters_in_use() if self.adapters else set()
        running, waiting = (
            [name for name, view in self.adapters.items() if (view.adapter, begun) in used]
            for begun in (True, False)
        )
        return running, waiting
