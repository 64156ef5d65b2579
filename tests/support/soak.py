"""Mixed requests over every route of a server of its own, with a tight cache, aborts, disconnects
and weight updates. Every logprob must equal its solo value under the version that it reports.

    PYTHONPATH=tests python -m support.soak [REQUESTS [CLIENTS]]
"""

import http.client
import itertools
import json
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path

import psutil
from safetensors.numpy import load

from logprobe import TrainerClient
from logprobe.server.app import ROUTES
from support.checkpoints import random_ids, random_model
from support.commands import launched
from support.services import pool, score, service_for, wait_until
from support.tokenizers import CORPUS, save_byte_level

VERSIONS = 3
CONTEXTS = [random_ids(150, seed) for seed in range(12)]


class Visitor:
    """One client. Its methods make a request each, and note what it said of which tokens."""

    def __init__(self, port, seed, claims):
        self.chance, self._claims = random.Random(seed), claims
        self.connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
        self._name = f"visitor-{seed}-"

    def ask(self, path, body, method="POST", statuses=(200,)):
        self.connection.request(method, path, None if body is None else json.dumps(body))
        reply = self.connection.getresponse()
        content = reply.read()
        assert reply.status in statuses, (path, reply.status, content[:300])
        if reply.status == 503:
            assert b"was aborted" in content or b"weights changed" in content, content[:300]
        return content if reply.status == 200 else None

    def frames(self, path, body):
        stream = self.chance.random() < 0.5
        content = self.ask(path, body | {"stream": stream})
        found = (
            [json.loads(f[6:]) for f in content.split(b"\n\n")[:-2]]
            if stream
            else [json.loads(content)]
        )
        assert not any("error" in frame for frame in found), found
        return found

    def prompt(self):
        shared = self.chance.choice(CONTEXTS)[: self.chance.randint(1, 150)]
        return shared + random_ids(self.chance.randint(0, 20), self.chance.getrandbits(32))

    def sampling(self):
        return {"temperature": self.chance.choice([0, 1]), "top_p": self.chance.choice([1, 0.9])}

    def claim(self, before, tokens, values, spans):
        assert len(tokens) == len(values) == spans[-1]["end"]
        for span in spans:
            self._claims.append(
                (
                    span["version"],
                    before + tokens[: span["end"]],
                    values[span["start"] : span["end"]],
                )
            )

    def completions(self):
        prompt, n = self.prompt(), self.chance.choice([1, 1, 3])
        body = {
            "prompt": prompt,
            "n": n,
            "logprobs": 2,
            "return_token_ids": True,
            **self.sampling(),
        }
        frames = self.frames("/v1/completions", body | {"max_tokens": self.chance.randint(1, 40)})
        for index in range(n):
            own = [
                choice
                for frame in frames
                for choice in frame["choices"]
                if choice["index"] == index
            ]
            values = [value for choice in own for value in choice["logprobs"]["token_logprobs"]]
            self.claim(
                prompt, [t for c in own for t in c["token_ids"]], values, own[-1]["weight_versions"]
            )

    def echo(self):
        prompts = [self.prompt() for _ in range(self.chance.randint(1, 4))]
        body = {"prompt": prompts, "echo": True, "max_tokens": 0, "logprobs": 1}
        for prompt, choice in zip(
            prompts, json.loads(self.ask("/v1/completions", body))["choices"], strict=True
        ):
            values = choice["logprobs"]["token_logprobs"][1:]
            assert choice["finish_reason"] == "abort" or len(values) == len(prompt) - 1
            self._claims.append((choice["weight_version"], prompt[: len(values) + 1], values))

    def chat(self):
        body = {
            "messages": [{"role": "user", "content": self.chance.choice(CORPUS)}],
            "max_tokens": 12,
        }
        body |= self.chance.choice([{}, {"stop": ["e", "th"]}, {"guided_regex": "[a-z ]+"}])
        reply = json.loads(
            self.ask("/v1/chat/completions", body | {"logprobs": True, "return_token_ids": True})
        )
        (choice,) = reply["choices"]
        values = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        self.claim(
            reply["prompt_token_ids"], choice["token_ids"], values, choice["weight_versions"]
        )

    def streamed_chat(self):
        messages = [{"role": "user", "content": self.chance.choice(CORPUS)}]
        body = {"messages": messages, "max_tokens": 8, "logprobs": True, "stream": True}
        assert self.ask("/v1/chat/completions", body).endswith(b"data: [DONE]\n\n")

    def beams(self):
        prompt = self.prompt()
        body = {"prompt": prompt, "n": 2, "use_beam_search": True, "max_tokens": 3, "logprobs": 0}
        for choice in json.loads(self.ask("/v1/completions", body | {"return_token_ids": True}))[
            "choices"
        ]:
            if choice["token_ids"]:
                self.claim(
                    prompt,
                    choice["token_ids"],
                    choice["logprobs"]["token_logprobs"],
                    choice["weight_versions"],
                )

    def native(self):
        prompt, dialect = self.prompt(), self.chance.choice(["sglang", "lmdeploy"])
        own = (
            {"sampling_params": {"max_new_tokens": 30}, "rid": self._name}
            if dialect == "sglang"
            else {"max_tokens": 30}
        )
        reply = json.loads(
            self.ask(f"/{dialect}/generate", {"input_ids": prompt, "return_logprob": True, **own})
        )
        meta = reply["meta_info"]
        entries = meta["output_token_logprobs"] or []
        self.claim(
            prompt, [e[1] for e in entries], [e[0] for e in entries], meta["weight_versions"]
        )

    def bulk(self):
        prompt = self.prompt()
        if content := self.ask("/v1/logprobs", {"input_ids": [prompt]}, statuses=(200, 503)):
            header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
            (version,) = json.loads(header["__metadata__"]["weight_versions"])
            self._claims.append((version, prompt, load(content)["logprobs"].tolist()))

    def reward(self):
        prompt = self.prompt()
        if content := self.ask("/v1/reward", {"messages": prompt}, statuses=(200, 503)):
            self._claims.append(("judge", prompt, json.loads(content)["data"][0]["score"]))

    def any_route(self):
        path, route = self.chance.choice([(p, r) for p, r in ROUTES.items() if not r.admin])
        self.ask(path, route.example, route.methods[0], statuses=(200, 400, 404, 503))

    def mistake(self):
        wrong = self.chance.choice(
            [{"prompt": [-1]}, {"prompt": [5] * 2000}, {"prompt": "a", "n": 0}]
        )
        self.ask("/v1/completions", wrong, statuses=(400,))

    def disconnect(self):
        body = {"prompt": self.prompt(), "max_tokens": 500, "stream": self.chance.random() < 0.5}
        self.connection.request("POST", "/v1/completions", json.dumps(body | {"ignore_eos": True}))
        time.sleep(self.chance.random() / 20)
        self.connection.close()

    def abort(self):
        everything = self.chance.random() < 0.02
        self.ask(
            "/abort_request",
            {"abort_all": everything, "rid": f"visitor-{self.chance.randrange(13)}"},
        )


MIX = {Visitor.completions: 6, Visitor.echo: 4, Visitor.native: 4, Visitor.any_route: 3}
MIX |= dict.fromkeys((Visitor.chat, Visitor.streamed_chat, Visitor.bulk, Visitor.reward), 2)
MIX |= dict.fromkeys((Visitor.beams, Visitor.mistake, Visitor.disconnect, Visitor.abort), 1)


def keep_updating(client, models, folders, finished):
    """From disk and over HTTP, also while paused. A version's name ends in its weights' number."""
    for count in itertools.count(1):
        if finished.wait(0.3):
            return count - 1
        which, paused = count % VERSIONS, count % 4 == 0
        if paused:
            client.post("/pause?mode=keep")
        if count % 2:
            TrainerClient(client.url).push_weights(models[which], version=f"{count}-{which}")
        else:
            path = str(folders[which])
            client.post(
                "/update_weights_from_disk", model_path=path, weight_version=f"{count}-{which}"
            )
        client.post("/resume" if paused else "/reset_prefix_cache")
    raise AssertionError


def verify(claims, folders, judge):
    with ExitStack() as stack:
        services = [stack.enter_context(service_for(f, threads=1)) for f in (*folders, judge)]

        @cache
        def solo(which, ids):
            services[which].engine.flush_cache()
            if which == VERSIONS:
                return pool(services[which], [list(ids)])[0][0].tolist()
            return score(services[which], [list(ids)])[0].prompt_scores.values.tolist()

        for version, ids, values in claims:
            which = {"default": 0, "judge": VERSIONS}.get(version)
            expected = solo(int(version[-1]) if which is None else which, tuple(ids))
            assert values == expected[len(expected) - len(values) :], (version, ids)


def soak(scratch, requests, clients):
    models = [random_model(seed=seed) for seed in range(VERSIONS)]
    *folders, judge = (scratch / str(number) for number in range(VERSIONS + 1))
    for model, folder in zip(
        [*models, random_model(head="ForSequenceClassification", num_labels=1)],
        [*folders, judge],
        strict=True,
    ):
        model.save_pretrained(folder)
        save_byte_level(folder)

    claims, made, memory = [], Counter(), []
    numbers, finished = itertools.count(1), threading.Event()
    flags = (
        "--port",
        0,
        "--kv-cache-tokens",
        1536,
        "--max-num-seqs",
        48,
        "--max-num-batched-tokens",
        96,
    )
    with (
        launched("serve", folders[0], judge, *flags) as client,
        ThreadPoolExecutor(clients + 1) as threads,
    ):
        server = psutil.Process(client.process.pid)

        def visit(seed):
            visitor = Visitor(client.http.base_url.port, seed, claims)
            with closing(visitor.connection):
                while (number := next(numbers)) <= requests:
                    (act,) = visitor.chance.choices(list(MIX), list(MIX.values()))
                    act(visitor)
                    made[act.__name__] += 1
                    if number % (requests // 10) == 0:
                        memory.append(round(server.memory_info().rss / 1e6, 1))

        updates = threads.submit(keep_updating, client, models, folders, finished)
        try:
            list(threads.map(visit, range(clients)))
        finally:
            finished.set()
        report = {"requests": made, "updates": updates.result(), "megabytes": memory}
        wait_until(
            lambda: (
                client.get("/get_load")
                == [{"dp_rank": 0, "num_reqs": 0, "num_waiting_reqs": 0, "num_tokens": 0}]
            )
        )
        for line in client.http.get("/metrics").text.splitlines():
            for name, mark in (
                ("preemptions", "vllm:num_preemptions_total"),
                ("aborted", 'reason="abort"'),
            ):
                if mark in line and "_total{" in line:
                    report[name] = report.get(name, 0) + int(float(line.split()[-1]))
        assert not [line for line in client.log if "ERROR" in line], client.log
    verify(claims, folders, judge)
    return report | {"values": sum(len(values) for *_, values in claims)}


if __name__ == "__main__":
    sizes = [*map(int, sys.argv[1:]), *(20_000, 128)[len(sys.argv) - 1 :]]
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(soak(Path(scratch), *sizes), indent=2))
