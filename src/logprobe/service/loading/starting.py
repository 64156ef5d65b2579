"""Starts an engine over loaded models."""

import logging
from collections.abc import Sequence

from logprobe.backends.protocol import Backend
from logprobe.engine import CacheBudget, Engine, EngineModel, SchedulerSettings
from logprobe.errors import ModelError
from logprobe.service.loading.memory import cache_budgets, divide
from logprobe.service.loading.model import LoadedModel, ServedModel
from logprobe.service.loading.self_test import SelfTest, run_self_test
from logprobe.service.settings import Settings

log = logging.getLogger(__name__)


def start_engine(
    models: Sequence[LoadedModel], backend: Backend, settings: Settings, step_tokens: int
) -> tuple[Engine, list[ServedModel]]:
    """Gives each model its KV cache, and returns the engine with the models that it serves."""
    budgets = cache_budgets(models, backend, settings, step_tokens)
    started, served = [], []
    tests_itself = backend.has_tensor_cores if settings.self_test is None else settings.self_test
    for model_id, (model, budget) in enumerate(zip(models, budgets, strict=True)):
        started.append(_start(model, backend, budget))
        capacity = started[-1].blocks * backend.block_tokens
        runner, blocks = started[-1].runner, started[-1].blocks
        tested = run_self_test(model, backend, runner, blocks) if tests_itself else None
        served.append(
            ServedModel(**vars(model), model_id=model_id, capacity=capacity, self_test=tested)
        )
        if tested:
            _log(model.name, tested)
        if capacity < model.context and not settings.kv_cache_tokens:
            log.warning(
                "%s: memory only holds %d of its context's %d tokens, which also shortens "
                "default windows and limits",
                *(model.name, capacity, model.context),
            )
    log.info(
        "%s; cache of %d tokens (%.1f GB%s)",
        backend.describe(),
        served[0].capacity,
        sum(budget.bytes for budget in set(budgets)) / 1e9,
        ", taken as it fills" if backend.shares_cache else "",
    )
    if not backend.exact:
        log.warning("these operations are not bit-exact: a logprob can move with the batch")
    scheduling = SchedulerSettings(
        max_sequences=settings.max_num_seqs,
        max_step_tokens=step_tokens,
        max_drafts=settings.num_speculative_tokens,
        plans_ahead=backend.leaves_a_cpu,
        timeout=settings.limits.max_waiting_time,
    )
    return Engine(started, scheduling), served


def _log(name: str, tested: SelfTest) -> None:
    for check in tested.checks:
        level = logging.ERROR if check.outcome == "failed" else logging.INFO
        log.log(level, "%s: self-test %s: %s (%s)", name, check.outcome, check.name, check.detail)
    if tested.failed:
        log.error(
            "%s is NOT bit-exact here, and its values may be wrong. Please send us the report of "
            "`logprobe check`",
            name,
        )


def _start(model: LoadedModel, backend: Backend, budget: CacheBudget) -> EngineModel:
    blocks, snapshots = divide(budget.bytes, model, backend)
    try:
        runner = backend.start(model.program, model.weights, blocks, snapshots)
    except (ValueError, MemoryError) as error:
        size = f"{budget.bytes / 1e9:.1f} GB"
        raise ModelError(
            f"{model.name} cannot be started with a cache of {size} (--kv-cache-tokens): {error}"
        ) from error
    return EngineModel(
        program=model.program,
        weights=model.weights,
        runner=runner,
        cache=budget,
        block_bytes=model.block_bytes,
        fingerprint=model.fingerprint_of(model.digests, backend),
        blocks=blocks,
        snapshots=snapshots,
        snapshot_bytes=model.snapshot_bytes,
    )
