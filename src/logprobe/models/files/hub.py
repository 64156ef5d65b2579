"""From a hub name or a path to a local folder."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from logprobe.errors import ModelError

log = logging.getLogger(__name__)
_TEXT_FILES = [
    "adapter_config.json",
    *("config.json", "generation_config.json", "modules.json", "1_Pooling/config.json"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
]
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model")
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file, or an empty one if there is no such file."""
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"{path} cannot be read as JSON: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} does not hold a JSON object")
    return content


def weight_files(folder: Path) -> list[Path]:
    """The files that should hold the weights: safetensors if there are any, sharded or not."""
    for name in WEIGHT_FILES:
        if (folder / name).is_file():
            return [folder / name]
        if shards := read_json(folder / f"{name}.index.json").get("weight_map"):
            return [folder / Path(shard).name for shard in sorted(set(shards.values()))]
    return []


def locate(name: str, revision: str | None = None, *, weights: bool = True) -> Path:
    """A folder with the model's files. A complete copy in the cache is used with no network."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists() or name.startswith((".", "~", os.sep)) or name.count("/") > 1:
        raise ModelError(f"{name} is neither a folder nor the name of a model on the hub")
    cached = _cached(name, revision or "main")
    if not (cached and _complete(cached, weights)):
        return _download(name, revision, weights)
    if weights and _may_lack_pooling(cached):
        try:
            return _download(name, revision, weights)
        except ModelError:
            log.warning("%s: the hub is out of reach, so its pooling settings are unknown", name)
    return cached


def _cached(name: str, revision: str) -> Path | None:
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = Path(HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
    reference = repository / "refs" / revision
    commit = reference.read_text().strip() if reference.is_file() else revision
    folder = repository / "snapshots" / commit
    return folder if folder.is_dir() else None


def _complete(folder: Path, weights: bool) -> bool:
    if any((folder / name).is_file() for name in ADAPTER_FILES):
        return True
    if not any((folder / name).is_file() for name in TOKENIZER_FILES):
        return False
    files = [*weight_files(folder), folder / "config.json"]
    return not weights or (len(files) > 1 and all(file.is_file() for file in files))


def _may_lack_pooling(folder: Path) -> bool:
    """transformers caches an embedding model without the files that say how to pool it."""
    architectures = str(read_json(folder / "config.json").get("architectures", "For"))
    is_bare = "For" not in architectures and "Head" not in architectures
    return is_bare and not (folder / "modules.json").is_file()


def _download(name: str, revision: str | None, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    def fetch(patterns: list[str]) -> Path:
        try:
            return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
        except Exception as error:  # The hub client's errors share no base class.
            reason = " ".join(str(error).split())
            raise ModelError(
                f"{name} is not a folder, and downloading it from the hub failed: {reason}"
            ) from error

    # The weights come last, so that a cached copy which has them has everything.
    folder = fetch(_TEXT_FILES)
    if weights and (folder / ADAPTER_CONFIG).is_file() and not (folder / "config.json").is_file():
        return fetch(list(ADAPTER_FILES))
    for file in WEIGHT_FILES if weights else ():
        fetch([file, f"{file}.index.json"])
        if shards := weight_files(folder):
            return fetch([shard.name for shard in shards])
    return folder
