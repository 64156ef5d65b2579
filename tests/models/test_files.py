import copy
import io
import pickle
import shutil
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.checkpoints import edit_json, random_ids
from support.services import score, service_for

from logprobe.errors import ModelError
from logprobe.formats.checkpoint import read_tensors
from logprobe.formats.tensors import TensorFileError
from logprobe.service.settings import ModelSettings


def result(folder, dtype="auto"):
    with service_for(folder, dtype=dtype) as service:
        return service.models[0].dtype, score(service, [random_ids(40)])[
            0
        ].prompt_scores.values.tolist()


@pytest.fixture
def own(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "model")


def test_shards(save, reference, folder):
    sharded = save(reference, max_shard_size="50KB")
    assert len(list(sharded.glob("*.safetensors"))) > 3
    assert result(sharded) == result(folder)


@pytest.mark.parametrize(
    ("stored", "served"), [(torch.float16, "float32"), (torch.bfloat16, "bfloat16")]
)
def test_half_precision_checkpoints(save, reference, stored, served):
    model = copy.deepcopy(reference).to(stored)
    assert result(save(model)) == result(save(model.float()), served)


@pytest.mark.parametrize("zipped", [True, False])
def test_torch_archives(own, folder, reference, zipped):
    (own / "model.safetensors").unlink()
    state = reference.state_dict()
    state["lm_head.weight"] = state["lm_head.weight"].T.contiguous().T
    state["model.norm.weight"] = torch.cat([torch.zeros(3), state["model.norm.weight"]])[3:]
    state["position_ids"] = torch.arange(5)
    torch.save(state, own / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert result(own) == result(folder)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_is_never_executed(own, tmp_path, zipped):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    (own / "model.safetensors").unlink()
    torch.save({"x": Touch()}, own / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    with pytest.raises(ModelError, match=r"call of _?io\.open"):
        result(own)
    with pytest.raises(TensorFileError):
        read_tensors(pickle.dumps(Touch()))
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_a_damaged_archive_is_refused_or_read_within_bounds(zipped):
    stream, random = io.BytesIO(), np.random.default_rng(0)
    torch.save(torch.ones(3, 4).T, stream, _use_new_zipfile_serialization=zipped)
    refused = 0
    for _ in range(3000):
        data = np.frombuffer(stream.getvalue(), np.uint8).copy()
        data[random.integers(len(data), size=2)] = random.integers(256, size=2)
        try:
            for tensor in read_tensors(data.tobytes()).values():
                assert tensor.dtype != "F32" or tensor.rows(0, 1).size <= 12
        except TensorFileError:
            refused += 1
    assert refused > 300


def test_an_archive_whose_offset_no_file_can_have_is_refused():
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", b"")
        archive.infolist()[0].header_offset = 2**63
    with pytest.raises(TensorFileError, match="not a readable"):
        read_tensors(stream.getvalue())


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "mamba", "auto_map": {"AutoModel": "own.Model"}}, "'mamba'"),
        ({"architectures": ["LlamaForQuestionAnswering"]}, "LlamaForQuestionAnswering"),
        ({"architectures": ["LlamaBidirectionalModel"]}, "LlamaBidirectionalModel"),
        ({"architectures": ["LlamaForMaskedLM"]}, "--runner pooling"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization_config"),
        ({"hidden_act": "mish"}, "hidden_act = 'mish'"),
        ({"rope_parameters": {"rope_type": "mrope"}}, "rope_type = 'mrope'"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"hidden_size": "60"}, "hidden_size"),
        ({"num_hidden_layers": 3}, r"no tensor model\.layers\.2"),
        ({"intermediate_size": 78}, r"gate_proj\.weight has the shape \[77, 60\]"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(own, changes, named):
    edit_json(own / "config.json", **changes)
    with pytest.raises(ModelError, match=named):
        result(own)


def test_a_ban_on_tokens_that_is_not_applied_is_logged(own, caplog):
    edit_json(own / "generation_config.json", suppress_tokens=[7])
    result(own)
    assert "suppress_tokens is not applied" in caplog.text


def test_damaged_weights_are_refused_by_name(own):
    file = own / "model.safetensors"
    tensors = {name: value.clone() for name, value in load_file(file).items()}
    save_file(tensors | {"lm_head.weight": tensors["lm_head.weight"].to(torch.int8)}, file)
    with pytest.raises(ModelError, match=r"lm_head\.weight is I8"):
        result(own)
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(ModelError, match="ends inside the tensor"):
        result(own)
    file.unlink()
    with pytest.raises(ModelError, match=r"no model\.safetensors"):
        result(own)


def test_a_context_beyond_the_model_is_refused(folder):
    with pytest.raises(ModelError, match="holds 1024 tokens"):
        service_for(ModelSettings(str(folder), max_model_len=1025))


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:5e1f\nsize 269060552\n"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("model.safetensors", b"", "model.safetensors is empty"),
        ("model.safetensors", LFS_POINTER, "model.safetensors is a Git LFS pointer"),
        ("model.safetensors", b"<!DOCTYPE html><html>", "not in the safetensors format"),
        ("tokenizer.json", LFS_POINTER, "tokenizer.json is a Git LFS pointer"),
        ("chat_template.jinja", "{{ 'é' }}".encode("cp1252"), r"chat_template\.jinja .* UTF-8"),
    ],
)
def test_a_file_that_is_not_what_its_name_says_is_refused_with_the_cause(own, name, content, cause):
    (own / name).write_bytes(content)
    with pytest.raises(ModelError, match=cause):
        result(own)
