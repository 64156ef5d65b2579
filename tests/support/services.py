"""Services with no server around them."""

import threading
import time
from contextlib import closing, contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np

from logprobe.backends.hardware import Hardware
from logprobe.service.loading import loader
from logprobe.service.options import Options
from logprobe.service.prompts import Prompt
from logprobe.service.service import Service
from logprobe.service.settings import ModelSettings, Settings


def service_for(*models, dtype="auto", backend=None, threads=None, **settings):
    stored = {"quantization" if dtype in ("int8", "w8a8") else "dtype": dtype}
    models = [
        m if isinstance(m, ModelSettings) else ModelSettings(str(m), **stored) for m in models
    ]
    hardware = Hardware("cpu", threads=threads)
    settings = {"kv_cache_tokens": 16384, "hardware": hardware, "self_test": False} | settings
    return closing(Service(models, Settings(**settings), backend))


def float32_attention():
    """Within this, only its integer activations part a quantised model from its decoded weights."""
    return mock.patch.object(loader, "_choose_dtype", return_value="float32")


def start(service, prompts, **options):
    shared = Options(**options)
    return service.generate(
        service.model(None, "generate"), [(Prompt("prompt", p), shared) for p in prompts]
    )


def generate(service, prompts, **options):
    return start(service, prompts, **options).wait()


def score(service, prompts, **options):
    return generate(service, prompts, **{"max_tokens": 0, "prompt_logprobs": 0} | options)


def pool(service, prompts, **options):
    model = service.model(None, "score", "embed")
    return [
        u.states
        for u in service.pool(model, [Prompt("input", p) for p in prompts], **options).wait()
    ]


def bits(scores):
    """Everything in a report, in a form that `==` compares bit for bit."""
    if scores is None:
        return None
    arrays = (getattr(scores, name) for name in scores.__slots__)
    return [array.view(np.uint32).tolist() for array in arrays]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


@contextmanager
def stepping(service):
    """Holds the first model before each step. Gives a function that lets some steps run, and
    returns when the next is waiting or no work is left."""
    scheduler = service.engine._scheduler
    queue, permits, asked, granted = scheduler.queues[0], threading.Semaphore(0), [], []
    runner = queue.runner

    def run_when_permitted(step):
        asked.append(step)
        assert permits.acquire(timeout=60)
        return runner.run(step)

    def advance(steps):
        wait_until(lambda: len(asked) > len(granted))
        granted.extend([None] * steps)
        for _ in range(steps):
            permits.release()
        wait_until(lambda: len(asked) > len(granted) or not scheduler.sequences)

    advance.until_a_command_waits = lambda: wait_until(
        lambda: not service.engine._loop._commands.empty()
    )
    queue.runner = SimpleNamespace(run=run_when_permitted)
    try:
        yield advance
    finally:
        queue.runner = runner
        permits.release()


@contextmanager
def in_one_step(service):
    """The requests that are started within this are all computed in one step, which ends them."""
    engine = service.engine
    engine.pause(0, "gathering")
    steps = engine.counts().steps
    yield
    engine.resume(0, "gathering")
    wait_until(lambda: not engine.sequences_under_way, 300)
    assert engine.counts().steps == steps + 1
