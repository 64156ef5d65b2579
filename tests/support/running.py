"""Services, and servers on a socket."""

import json
import threading
import time
from contextlib import closing, contextmanager
from types import SimpleNamespace

import httpx
import numpy as np

from logprobe.backends.cpu import CpuBackend
from logprobe.server import run
from logprobe.server.app import create_app
from logprobe.server.context import ServerSettings
from logprobe.service.control import Control
from logprobe.service.options import Options
from logprobe.service.prompts import Prompt
from logprobe.service.service import Service
from logprobe.service.settings import ModelSettings, Settings


def service_for(*models, dtype="auto", isa=None, **settings):
    stored = {"quantization": "int8"} if dtype == "int8" else {"dtype": dtype}
    models = [
        m if isinstance(m, ModelSettings) else ModelSettings(str(m), **stored) for m in models
    ]
    settings = Settings(**{"kv_cache_tokens": 16384} | settings)
    return closing(Service(models, settings, CpuBackend(settings.threads, isa)))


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
    scheduler = service.engine.scheduler
    lane, permits, asked, granted = scheduler.lanes[0], threading.Semaphore(0), [], []
    runner = lane.runner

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

    advance.until_a_command_waits = lambda: wait_until(lambda: not service.engine._commands.empty())
    lane.runner = SimpleNamespace(run=run_when_permitted)
    try:
        yield advance
    finally:
        lane.runner = runner
        permits.release()


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


class Client:
    def __init__(self, url, service=None):
        self.url, self.service = url, service
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False)

    def get(self, path):
        return self.http.get(path).raise_for_status().json()

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return json.loads(response.text, parse_constant=_refuse) if response.text else None

    def events(self, path, **body):
        response = self.http.post(path, json={"stream": True} | body)
        assert response.headers["content-type"].startswith("text/event-stream"), response.text
        *frames, done, nothing = response.text.split("\n\n")
        assert (done, nothing) == ("data: [DONE]", "")
        return [
            json.loads(frame.removeprefix("data: "), parse_constant=_refuse) for frame in frames
        ]

    def refusal(self, path, status=400, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == status, response.text
        return response.json().get("error", response.json())

    def complete(self, prompt, **body):
        return self.post("/v1/completions", prompt=prompt, **body)["choices"][0]

    def chat(self, content, **body):
        messages = [{"role": "user", "content": content}]
        return self.post("/v1/chat/completions", messages=messages, **body)["choices"][0]

    def ids(self, text):
        return self.post("/tokenize", prompt=text, add_special_tokens=False)["tokens"]

    def saying(self, text, *ending):
        """The fields of a request that make the model say `text`, and then `ending`."""
        script = self.ids(text) + list(ending)
        processor = {"qualname": "support.processors.Script", "args": [script]}
        return {"logits_processors": [processor], "max_tokens": len(script), "temperature": 0}


@contextmanager
def serving(*models, server=None, **settings):
    with service_for(*models, **settings) as service:
        listener = run.bind("127.0.0.1", 0)
        listener.listen()
        web = run.configure(create_app(service, Control(service), ServerSettings(**server or {})))
        thread = threading.Thread(target=web.run, args=([listener],), daemon=True)
        client = Client(f"http://127.0.0.1:{listener.getsockname()[1]}", service)
        thread.start()
        try:
            yield client
        finally:
            client.http.close()
            web.should_exit = True
            thread.join(30)
