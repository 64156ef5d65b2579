"""What a trainer or an operator can do to a running service."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from logprobe.errors import NotFoundError, RequestError
from logprobe.models.adapters import StoredAdapter
from logprobe.service.control.broadcast import Group
from logprobe.service.control.updates import Updater, as_request_errors
from logprobe.service.loading.adapters import with_adapter
from logprobe.service.loading.model import ServedModel
from logprobe.service.service import Service

PauseMode = Literal["abort", "wait", "keep"]


class Control:
    """Pauses models, and manages their updaters, adapters and process groups."""

    def __init__(self, service: Service) -> None:
        self._service, self._engine = service, service.engine
        self._updaters = {
            m.model_id: Updater(
                m, service.backend, service.engine, lambda: service.adapters.values()
            )
            for m in service.models
        }
        self._groups: dict[str, Group] = {}
        self._lock = threading.Lock()

    def model(self, name: str | None) -> ServedModel:
        """The model of that name; by default the only generative one, or the only one."""
        models = self._service.models
        if name not in (None, "", "default"):
            if (model := self._service.model(name)).parent:
                raise RequestError("model", f"{name} is an adapter: name its base, {model.parent}")
            return model
        candidates = [model for model in models if model.head.task == "generate"] or models
        if len(candidates) > 1:
            raise RequestError("model", f"name one of {', '.join(m.name for m in candidates)}")
        return candidates[0]

    def updater(self, model: ServedModel) -> Updater:
        return self._updaters[model.model_id]

    def set_version(self, model: ServedModel, version: str) -> None:
        self._engine.set_version(model.model_id, version)

    def is_paused(self, model: ServedModel, reason: str) -> bool:
        return self._engine.is_paused(model.model_id, reason)

    def pause(self, model: ServedModel, mode: PauseMode, reason: str = "paused") -> None:
        """Makes new requests wait. Those under way are aborted, finished first, or frozen."""
        self._engine.pause(model.model_id, reason, freeze=mode == "keep")
        if mode == "abort":
            self._service.abort(model=model)
        if mode != "keep":
            self._engine.drain(model.model_id)

    def resume(self, model: ServedModel, reason: str = "paused") -> None:
        self._engine.resume(model.model_id, reason)

    def sleep(self, model: ServedModel, mode: PauseMode) -> None:
        """Pauses a model, and gives its cache's memory back."""
        self.pause(model, mode, "asleep")
        self._engine.release_cache(model.model_id)

    def load_adapter(
        self,
        model: ServedModel,
        name: str,
        source: str | StoredAdapter,
        replacing: bool,
        version: str | None = None,
    ) -> str:
        """Loads an adapter, and returns the weight version that its replies have."""
        service = self._service
        with self._lock:
            if any(name in each.names for each in service.models) or (
                name in service.adapters and not replacing
            ):
                ways = "load_inplace, or a server with --lora-load-inplace,"
                raise RequestError("lora_name", f"{name} is taken; {ways} replaces an adapter")
            with as_request_errors():
                adapted = with_adapter(
                    model, name, source, version, service.backend, self.updater(model).has_updated
                )
            service.adapters = service.adapters | {name: adapted}
        assert adapted.adapter
        return service.version(model) + adapted.adapter.suffix

    def unload_adapter(self, name: str) -> None:
        """Unloads an adapter. Requests under way finish with it."""
        service = self._service
        with self._lock:
            if name not in service.adapters:
                raise NotFoundError("lora_name", f"no adapter is named {name}")
            service.adapters = {key: each for key, each in service.adapters.items() if key != name}

    def join_group(
        self, name: str, address: str, port: int, rank: int, size: int, backend: str
    ) -> None:
        if name in self._groups:
            self.leave_group(name)
        self._abandon_sessions()
        self._groups[name] = Group(name, address, port, rank, size, backend)

    def leave_group(self, name: str) -> None:
        self._group(name).leave()
        del self._groups[name]
        self._abandon_sessions()

    def _abandon_sessions(self) -> None:
        for updater in self._updaters.values():
            updater.abandon()

    @contextmanager
    def receiving(self, name: str) -> Iterator[Group]:
        """Gives a group to receive a broadcast from.

        Any failure leaves the server out of step with the sender, so it leaves the group.
        """
        group = self._group(name)
        try:
            yield group
        except Exception:
            self.leave_group(name)
            raise

    def _group(self, name: str) -> Group:
        if name not in self._groups:
            raise RequestError("group_name", f"the server is in no group named {name}")
        return self._groups[name]
