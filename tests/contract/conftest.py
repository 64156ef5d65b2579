"""One contract for every back end. These tests need no server and no network."""

import importlib.util
import os
from contextlib import closing
from functools import partial
from unittest import mock

import pytest
from support.devices import GPUS
from support.services import service_for

from logprobe.backends.choice import open_backend
from logprobe.backends.hardware import Hardware

DEVICE = "cuda" if GPUS else "cpu"
TARGETS = {
    "native": Hardware("cpu"),
    "plain": Hardware("pytorch", "cpu", threads=1),
    "plain-tp2": Hardware("pytorch", "cpu", tensor_parallel_size=2),
    "triton": Hardware("pytorch", DEVICE),
}
if GPUS > 1:  # Two interpreters are slow. test_ranks.py shows that they give the bits of one.
    TARGETS["triton-tp2"] = Hardware("pytorch", DEVICE, tensor_parallel_size=2)


class Lent:
    """A back end for many services in turn, since starting ranks takes seconds."""

    def __init__(self, backend, name):
        self._backend, self.name = backend, name
        self.interpreted = name.startswith("triton") and not GPUS

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def close(self):
        pass


@pytest.fixture(
    scope="module",
    params=[pytest.param(n, marks=() if n == "native" else pytest.mark.slow) for n in TARGETS],
)
def backend(request):
    name = request.param
    if name.startswith("triton") and not importlib.util.find_spec("triton"):
        pytest.skip("needs Triton")
    with mock.patch.dict(os.environ, {"TRITON_INTERPRET": "0"} if "plain" in name else {}):
        opened = open_backend(TARGETS[name])
    assert opened.exact == ("plain" not in name)
    with closing(opened):
        yield Lent(opened, name)


@pytest.fixture
def serve(backend):
    return partial(service_for, backend=backend, kv_cache_tokens=1024)
