"""Runs pytest over another build of the C++ module. Its arguments: that build, then pytest's."""

import importlib.util
import sys
from pathlib import Path

import pytest

NAME = "logprobe.backends.cpu._native"

(library,) = Path(sys.argv[1]).glob("logprobe/backends/cpu/_native*.so")
spec = importlib.util.spec_from_file_location(NAME, library)
sys.modules[NAME] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[NAME])
assert importlib.import_module("logprobe.backends.cpu")._native.__file__ == str(library.resolve())
sys.exit(pytest.main(sys.argv[2:]))
