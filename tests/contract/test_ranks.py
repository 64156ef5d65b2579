"""The Triton kernels give the same bits for any --tp, and however a step's work is spread."""

import importlib.util
from contextlib import closing
from functools import cache

import numpy as np
import pytest
import torch
from support.checkpoints import random_ids, reference_scores
from support.devices import GPUS
from support.families import DECODERS, build
from support.policies import adapted, load_adapter
from support.services import bits, service_for

from logprobe.backends.choice import open_backend
from logprobe.backends.hardware import Hardware
from logprobe.backends.pytorch.batch import pack
from logprobe.backends.pytorch.kernels import Epilogue
from logprobe.backends.pytorch.plain import PlainKernels
from logprobe.backends.pytorch.slices import Cut
from logprobe.backends.pytorch.split import Share
from logprobe.backends.pytorch.weights import Matrix
from logprobe.models.definition import Origin, define
from logprobe.program.operations import Attend
from logprobe.program.step import Span
from logprobe.service.options import Options
from logprobe.service.prompts import Prompt

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton"),
]
DEVICE = "cuda" if GPUS else "cpu"
IDS = random_ids(5)
# So many ranks can each have a head, and a slice of 64 columns.
MOST = 8 if GPUS >= 8 else 4
SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "intermediate_size": 64 * MOST, "head_dim": 64}
SIZES |= {"num_attention_heads": MOST, "num_key_value_heads": MOST}
DELTA = {"linear_num_key_heads": MOST, "linear_num_value_heads": MOST, "linear_key_head_dim": 16}
DELTA |= {"linear_value_head_dim": 64, "head_dim": 80, "num_hidden_layers": 2}
DELTA |= {"layer_types": ["linear_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 9, "num_experts_per_tok": 5, "intermediate_size": 16}
# Each has its family, its sizes, its number format, and whether it is given an adapter.
CASES = {
    "dense": ("llama", {"attention_bias": True, "mlp_bias": True}, "float32", True),
    "dense in int8": ("llama", {}, "int8", False),
    "experts": ("gpt_oss", EXPERTS | {"layer_types": ["full_attention"]}, "float32", False),
    "hybrid": ("qwen3_5", DELTA, "float32", False),
}


@cache
def model_of(case):
    family, sizes, *_ = CASES[case]
    model_type, settings, _ = DECODERS[family]
    return build(model_type, settings | SIZES | sizes)


@pytest.fixture(scope="module")
def folders(save):
    return {case: save(model_of(case)) for case in CASES}


def results(folders, ranks):
    """For each case, the updates of a prompt that is scored and continued."""
    options, found = Options(max_tokens=2, seed=0, prompt_logprobs=2, logprobs=2), {}
    with closing(open_backend(Hardware("pytorch", DEVICE, tensor_parallel_size=ranks))) as backend:
        assert backend.exact
        for case, (*_, dtype, adapts) in CASES.items():
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(backend, "close", lambda: None)
                with service_for(
                    folders[case], dtype=dtype, backend=backend, kv_cache_tokens=64
                ) as service:
                    views = [service.models[0]]
                    views += [load_adapter(service, adapted(model_of(case)))] if adapts else []
                    found[case] = service.generate(
                        views, [(Prompt("a", IDS), options)] * len(views)
                    ).wait()
    return found


@pytest.fixture(scope="module")
def of_one_rank(folders):
    return results(folders, 1)


def test_triton_on_one_rank_matches_transformers_at_these_sizes(of_one_rank):
    for case in ("dense", "experts", "hybrid"):
        found = of_one_rank[case][0].prompt_scores.values
        np.testing.assert_allclose(found, reference_scores(model_of(case), IDS), atol=1e-3)


@pytest.mark.parametrize("ranks", [ranks for ranks in (2, 4, 8) if ranks <= MOST])
def test_triton_gives_the_bits_of_one_rank_for_any_tp(folders, of_one_rank, ranks, caplog):
    if 0 < GPUS < ranks:
        pytest.skip(f"needs {ranks} GPUs")

    def exactly(updates):
        return [(u.token_ids, bits(u.prompt_scores), bits(u.scores)) for u in updates]

    for case, updates in results(folders, ranks).items():
        assert exactly(updates) == exactly(of_one_rank[case]), case
    assert "do not divide" not in caplog.text


@pytest.mark.parametrize("case", ["dense", "experts"])
def test_a_share_knows_whether_it_keeps_the_bits(folders, case):
    program = define(Origin.read(folders[case], None, "auto")).program
    assert [Share(program, 0, ranks).keeps_bits for ranks in (2, 3, 4)] == [True, False, True]


@pytest.fixture(scope="module")
def kernels():
    return open_backend(Hardware("pytorch", DEVICE)).kernels


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE)


def test_triton_adds_eight_slices_by_one_tree_wherever_they_are_summed(kernels, monkeypatch):
    x, values, epilogue = noise(3, 512), noise(20, 512), Epilogue(bias=noise(20))

    def product(columns, slices, epilogue=Epilogue()):  # noqa: B008 (It is frozen.)
        matrix, out = Matrix(values[:, columns].contiguous(), cut=Cut(slices)), x.new_empty(3, 20)
        kernels.matmul(x[:, columns].contiguous(), matrix, out, epilogue)
        return out

    leaves = [product(slice(start, start + 64), 1) for start in range(0, 512, 64)]
    while len(leaves) > 1:
        leaves = [first + second for first, second in zip(leaves[::2], leaves[1::2], strict=True)]
    expected = (leaves[0] + epilogue.bias).tolist()
    for programs in (1, 2, 4, 8):
        monkeypatch.setattr(
            "logprobe.backends.pytorch.triton_kernels.matmul._ENOUGH_PROGRAMS", programs
        )
        assert product(slice(None), 8, epilogue).tolist() == expected
    shares = [product(slice(start, start + 64), 1) for start in range(0, 512, 64)]
    kernels.add_up(torch.stack(shares), None, of_eight_ranks := x.new_empty(3, 20), epilogue)
    assert of_eight_ranks.tolist() == expected
    assert product(slice(None), 1, epilogue).tolist() != expected


@pytest.mark.skipif(GPUS, reason="only the interpreter is checked")
def test_triton_is_stopped_at_the_end_of_its_arguments(kernels):
    given = noise(3, 64), Matrix(noise(20, 64)), torch.empty(3, 20)
    kernels.matmul(*given, Epilogue(bias=noise(20)))
    with pytest.raises(Exception, match="out of bounds"):
        kernels.matmul(*given, Epilogue(bias=noise(19)))


def test_triton_adds_the_experts_of_eight_ranks_as_it_does_those_of_one(kernels):
    experts = noise(4, 24).topk(9).indices.sort().values
    given = noise(36, 7), torch.arange(36, device=DEVICE).view(4, 9), experts, noise(4, 9)
    parts = [kernels.mix(*given, range(first, first + 3), 24) for first in range(0, 24, 3)]
    kernels.add_up(torch.stack(parts), None, of_eight := torch.empty_like(parts[0]), Epilogue())
    assert of_eight.tolist() == kernels.mix(*given, range(24), 24).tolist()
    torch.testing.assert_close(of_eight, PlainKernels().mix(*given, range(24), 24))


@pytest.mark.parametrize(("window", "sinks"), [(0, False), (600, True)])
def test_triton_attends_alike_with_its_segments_spread_or_not(kernels, window, sinks):
    """Two tokens lie on each side of a segment's border, with two whole segments before them."""
    keys, op = noise(2, 1088, 1, 16), Attend(0, 1, 2, 0, 2, window, 0.25, 0.0)
    found, sinks = [], noise(2) if sinks else None
    for own, spread in ((kernels, True), (kernels, False), (PlainKernels(), False)):
        layout, packed = pack([Span([0] * 4, 1022, [*range(33)])], 8, True, 1056)
        batch, out = layout.view(torch.from_numpy(packed).to(DEVICE)), keys.new_empty(4, 32)
        assert batch.spread > 1
        batch.spread = batch.spread if spread else 1
        own.attend(noise(4, 64), None, keys, sinks, out, batch, op, True)
        found.append(out)
    assert found[0].tolist() == found[1].tolist()
    torch.testing.assert_close(found[0], found[2])
