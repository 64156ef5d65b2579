"""Weight updates. A second set of weights is filled and checked, then swapped in between steps."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from logprobe.backends.program import Program
from logprobe.backends.protocol import Backend
from logprobe.engine.loop import Engine
from logprobe.errors import ModelError, RequestError
from logprobe.models.definition import Definition, define
from logprobe.models.files.checkpoint import (
    Digests,
    bare_name,
    check_tensors,
    load_weights,
    sources_of,
)
from logprobe.models.files.hub import locate
from logprobe.models.files.tensors import Tensor, TensorFileError
from logprobe.service.model import ServedModel


@contextmanager
def refusing() -> Iterator[None]:
    """What would stop a server from starting only refuses the request of one that runs."""
    try:
        yield
    except (ModelError, TensorFileError, OSError) as error:
        raise RequestError(None, str(error)) from error


class Staging:
    """Weights that nothing reads yet."""

    def __init__(self, model: ServedModel, backend: Backend, program: Program) -> None:
        if model.adapter:
            raise RequestError(
                "model", f"{model.name} has an adapter built in: serve its base instead"
            )
        self._program, self._threads = program, backend.threads
        self.digests: Digests = {}
        self.names = {source.name for source in sources_of(program)}
        with refusing():
            self.weights = backend.allocate(program, model.dtype, model.int8, staged=True)

    def write(self, tensors: Mapping[str, Tensor]) -> None:
        with refusing():
            self.digests |= load_weights(
                self._program, tensors, self.weights, self._threads, finite=True
            )


class Updater:
    def __init__(self, model: ServedModel, backend: Backend, engine: Engine) -> None:
        self._model, self._backend, self._engine = model, backend, engine
        self._lock = threading.RLock()
        self._count = 0
        # Between `begin` and `end`: the parts so far, or None once one of them has failed.
        self._in_session = False
        self._session: Staging | None = None
        self._session_version: str | None = None

    def from_disk(self, source: str, version: str | None) -> str:
        with refusing():
            found = define(locate(source), self._model.settings.max_model_len)
        staging = self._stage(found)
        staging.write(found.tensors)
        return self.commit(staging, version)

    def stage_whole(self, announced: Mapping[str, Tensor]) -> Staging:
        """For a whole model whose names and shapes are known before its values."""
        with refusing():
            return self._stage(self._model.definition.with_tensors(announced))

    def _stage(self, found: Definition) -> Staging:
        if found.program.arithmetic() != self._model.program.arithmetic():
            raise RequestError(
                None, f"the weights are for another configuration than that of {self._model.name}"
            )
        return Staging(self._model, self._backend, found.program)

    def commit(self, staging: Staging, version: str | None) -> str:
        """Returns the new version: the one given, or else the number of this update."""
        with self._lock:
            self._count += 1
            self._count += (
                str(self._count) == self._engine.scheduler.lanes[self._model.lane].version
            )
            label = version or str(self._count)
            self._session = None  # It began from weights that are now gone.

            fingerprint = self._model.fingerprint_of(staging.digests, self._backend)

            def swap() -> None:
                self._model.weights.take(staging.weights)
                self._engine.scheduler.renew(self._model.lane, label, fingerprint)
                self._model.digests = staging.digests

            self._engine.call(swap)
        return label

    def begin(self) -> None:
        """Parts from now on take effect together, at `end`."""
        with self._lock:
            self.abandon()
            self._session, self._in_session = self._stage_copy(), True

    def abandon(self) -> None:
        with self._lock:
            self._in_session, self._session, self._session_version = False, None, None

    def end(self) -> str:
        with self._lock:
            staging, self._session, self._in_session = self._session, None, False
            if staging is None:
                raise RequestError(None, "no update was begun, or it failed or was overtaken")
            return self.commit(staging, self._session_version)

    def write_part(
        self, announced: Mapping[str, Tensor], arriving: Iterable[Tensor], version: str | None
    ) -> None:
        """Replaces some tensors. They are checked as announced before the first is asked for."""
        with self._lock:
            staging, self._session = self._session, None
            if self._in_session and staging is None:
                raise RequestError(None, "an earlier part of this update failed: begin it again")
            names = self._own_names(announced)
            staging = staging or self._stage_copy()
            for name, tensor in zip(names, arriving, strict=True):
                staging.write({name: tensor})
            if self._in_session:
                self._session, self._session_version = staging, version or self._session_version
            else:
                self.commit(staging, version)

    def _stage_copy(self) -> Staging:
        staging = Staging(self._model, self._backend, self._model.program)
        staging.weights.copy_from(self._model.weights)
        staging.digests = dict(self._model.digests)
        return staging

    def _own_names(self, announced: Mapping[str, Tensor]) -> list[str]:
        program = self._model.program
        # Trainers send a tied head beside its embeddings.
        own = {"lm_head.weight": "lm_head.weight"} | {
            bare_name(s.name): s.name for s in sources_of(program)
        }
        if unknown := [name for name in announced if bare_name(name) not in own]:
            raise RequestError("names", f"{self._model.name} has no tensor {unknown[0]}")
        names = [own[bare_name(name)] for name in announced]
        with refusing():
            check_tensors(program, dict(zip(names, announced.values(), strict=True)), whole=False)
        tied = announced.get("lm_head.weight")
        if tied and tied.shape != (self._model.size, program.hidden_size):
            raise RequestError("shapes", f"lm_head.weight cannot have the shape {list(tied.shape)}")
        return names
