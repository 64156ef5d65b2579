"""Coverage-guided fuzzing of the parsers that we wrote. Further arguments are libFuzzer's.

PYTHONPATH=tests python -m support.fuzzing tensors|gguf|replies|stops|files -max_total_time=60
"""

import io
import json
import sys
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import atheris
import numpy as np

# Atheris cannot instrument what the editable install's own loader imports, so that one comes last.
sys.meta_path.sort(key=lambda finder: "ScikitBuild" in type(finder).__name__)
with atheris.instrument_imports(include=["logprobe"]):
    from logprobe.batch.encoding import as_json
    from logprobe.batch.reading import InputFile
    from logprobe.batch.rows import FileError
    from logprobe.batch.spec import JobSpec
    from logprobe.errors import RequestError
    from logprobe.formats.checkpoint import read_tensors
    from logprobe.formats.gguf.reader import parse_gguf
    from logprobe.formats.tensors import FLOATS, TensorFileError
    from logprobe.text.replies.formats import CALL_FORMATS, REASONING_FORMATS, Layout
    from logprobe.text.transcript import OutputText, Stops
    from support.replies import CALLS, parse

SCRATCH = tempfile.TemporaryDirectory()


def tensors(data):
    if data[:1] == b"\x80":  # A pickle would seldom get past an archive's checksums by itself.
        with zipfile.ZipFile(wrapped := io.BytesIO(), "w") as archive:
            archive.writestr("a/data.pkl", data)
            archive.writestr("a/data/0", bytes(24))
        data = wrapped.getvalue()
    with suppress(TensorFileError):
        for tensor in read_tensors(data).values():
            if tensor.dtype in FLOATS and len(tensor.shape) == 2 and all(tensor.shape):
                assert tensor.rows(0, tensor.shape[0]).shape == tensor.shape


def gguf(data):
    with suppress(TensorFileError):
        for tensor in parse_gguf(data, data).tensors.values():
            with np.errstate(all="ignore"):
                assert tensor.values().shape == tensor.shape
            if tensor.encoding and len(tensor.shape) > 1:
                assert tensor.codes(0, tensor.height).codes.shape == (
                    tensor.height,
                    tensor.row_size,
                )


def replies(data):
    """However the text is cut, its parts are the same, and each lies where it says."""
    calls, reasoning = [*CALL_FORMATS.values(), None], [*REASONING_FORMATS.values(), None]
    layout = Layout(reasoning[data[0] // 16 % len(reasoning)], calls[data[0] % 16 % len(calls)])
    size, text = 1 + data[1] % 7, data[2:].decode(errors="replace")
    whole = parse(layout, [text])
    assert whole == parse(layout, [text[at : at + size] for at in range(0, len(text), size)])
    for part in whole:
        if part.kind == "call":
            json.loads(part.text)
        else:
            assert text.startswith(part.text, part.start)


def stops(data):
    """The output is the text up to the stop string that ends first."""
    marks, _, rest = data.partition(b"\n")
    wanted = [stop.decode(errors="ignore") or "x" for stop in marks.split(b",")]
    pieces = rest.split(b"|")
    vocabulary = SimpleNamespace(pieces=pieces, texts=[None] * len(pieces))
    patterns = Stops.of(wanted, vocabulary, frozenset())
    output, streamed = OutputText(vocabulary, (), patterns, frozenset(), False, False), ""
    for token in range(len(pieces)):
        if output.add(token, may_stop=True):
            break
        streamed += output.take(final=False)[0]
    whole = b"".join(pieces).decode(errors="replace")
    found = [(whole.find(stop) + len(stop), whole.find(stop)) for stop in wanted if stop in whole]
    if not any("\ufffd" in stop for stop in wanted):  # A broken last character is never matched.
        assert streamed + output.take(final=True)[0] == whole[: min(found)[1] if found else None]


def files(data):
    path, spec = (
        Path(SCRATCH.name, "input" + (".csv", ".tsv", ".json", "")[data[0] % 4]),
        JobSpec("score"),
    )
    path.write_bytes(data[1:])
    with suppress(FileError):
        for row in InputFile(path, spec.columns).rows():
            as_json(row.fields).encode()
            with suppress(RequestError):
                spec.columns.pick(row)


def tensor_seeds():
    import torch
    from safetensors.torch import save

    torch.save({"w": torch.ones(3, 2).t()}, saved := io.BytesIO())
    archive = zipfile.ZipFile(saved)
    return [saved.getvalue(), archive.read(archive.namelist()[0]), save({"w": torch.ones(2, 3)})]


def gguf_seeds():
    from support.gguf_files import write

    metadata = {"general.architecture": "a", "texts": ["b", ""], "numbers": [1.5], "split.count": 1}
    sizes = {"F16": 4, "Q4_0": 18, "MXFP4": 17, "Q6_K": 210}
    blocks = {kind: (np.ones((2, size), np.uint8), kind) for kind, size in sizes.items()}
    return [write(Path(SCRATCH.name, "seed.gguf"), metadata, blocks).read_bytes()]


def reply_seeds():
    for number, (name, text) in enumerate((name, CALLS[name]) for name in CALL_FORMATS):
        place = list(REASONING_FORMATS).index(name if name in REASONING_FORMATS else "think")
        reasoning = list(REASONING_FORMATS.values())[place]
        yield (
            bytes([16 * place + number, 2])
            + f"{reasoning.opening}a{reasoning.closing}{text}".encode()
        )


SEEDS = {
    tensors: tensor_seeds,
    gguf: gguf_seeds,
    replies: reply_seeds,
    stops: lambda: [b"aab,b\xc5\xbc\na|aa|c b\xc5|\xbc|aab"],
    files: lambda: [
        b'\x00title\nid, text\n1, "a ""b""\nc"\r\n',
        b"\x01context\tchoices\na\t[1]\n",
        b'\x02[{"text": "a\\""},\n// b\n "c", {"data": [{"text": [1]}]}]',
        b'\x03\xff\xfe{\x00"\x00t\x00"\x00:\x001\x00}\x00',
    ],
}

if __name__ == "__main__":
    target, corpus = (
        next(t for t in SEEDS if t.__name__ == sys.argv[1]),
        Path(SCRATCH.name, "corpus"),
    )
    corpus.mkdir()
    for number, seed in enumerate(SEEDS[target]()):
        (corpus / str(number)).write_bytes(seed)
    atheris.Setup(
        [sys.argv[0], str(corpus), "-timeout=10", *sys.argv[2:]], lambda data: target(data.ljust(2))
    )
    atheris.Fuzz()
