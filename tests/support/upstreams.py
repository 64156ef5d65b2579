"""Lists the request fields in an upstream's source, for `tests/server/upstream_fields.toml`.

PYTHONPATH=tests python -m support.upstreams vllm|sglang|lmdeploy|openai FOLDER

The folder is the package's own, such as `vllm/` from an unzipped wheel. Nothing of it is run.
"""

import ast
import sys
import textwrap
from pathlib import Path

_EMBEDDING = "EmbeddingCompletionRequest EmbeddingChatRequest EmbeddingBatchChatInputRequest"
_SCORE = "ScoreDataRequest ScoreQueriesDocumentsRequest ScoreQueriesItemsRequest ScoreTextRequest"
# For each upstream: the files with its request classes, and the classes of each of our routes.
# A second word after a route names an object in its body.
SOURCES = {
    "vllm": (
        [
            "entrypoints/[gs]*/**/protocol.py",
            "entrypoints/generate/generative_scoring/*.py",
            "entrypoints/openai/*/protocol.py",
            "entrypoints/pooling/*/protocol.py",
            "sampling_params.py",
        ],
        {
            "/v1/completions": "CompletionRequest",
            "/v1/completions structured_outputs": "StructuredOutputsParams",
            "/v1/completions stream_options": "StreamOptions",
            "/v1/completions response_format": "ResponseFormat",
            "/v1/chat/completions": "ChatCompletionRequest",
            "/v1/responses": "ResponsesRequest",
            "/inference/v1/generate": "GenerateRequest",
            "/inference/v1/generate sampling_params": "SamplingParams",
            "/tokenize": "TokenizeCompletionRequest TokenizeChatRequest",
            "/detokenize": "DetokenizeRequest",
            "/v1/embeddings": _EMBEDDING,
            "/pooling": "PoolingCompletionRequest PoolingChatRequest IOProcessorRequest",
            "/classify": "ClassificationCompletionRequest ClassificationChatRequest",
            "/score": _SCORE,
            "/rerank": "RerankRequest",
            "/generative_scoring": "GenerativeScoringRequest",
            "/v1/decisions": "DecisionRequest",
            "/v1/systemone": "StructuredDecisionRequest",
            "/v1/load_lora_adapter": "LoadLoRAAdapterRequest",
            "/v1/unload_lora_adapter": "UnloadLoRAAdapterRequest",
        },
    ),
    "sglang": (
        [
            "srt/entrypoints/openai/protocol.py",
            "srt/entrypoints/systemone/protocol.py",
            "srt/managers/io_struct.py",
            "srt/sampling/sampling_params.py",
        ],
        {
            "/v1/completions": "CompletionRequest",
            "/v1/completions stream_options": "StreamOptions",
            "/v1/chat/completions": "ChatCompletionRequest",
            "/v1/responses": "ResponsesRequest",
            "/tokenize": "TokenizeRequest",
            "/detokenize": "DetokenizeRequest",
            "/v1/embeddings": "EmbeddingRequest",
            "/classify": "ClassifyRequest",
            "/sglang/v1/rerank": "V1RerankReqInput",
            "/v1/score": "ScoringRequest",
            "/sglang/v1/decisions": "DecisionRequest",
            "/v1/systemone": "NemotronDecisionRequest",
            "/sglang/generate": "GenerateReqInput",
            "/sglang/generate sampling_params": "SamplingParams",
            "/encode": "EmbeddingReqInput",
            "/abort_request": "AbortReq",
            "/update_weights_from_disk": "UpdateWeightFromDiskReqInput",
            "/update_weights_from_distributed": "UpdateWeightsFromDistributedReqInput",
            "/init_weights_update_group": "InitWeightsUpdateGroupReqInput",
            "/destroy_weights_update_group": "DestroyWeightsUpdateGroupReqInput",
            "/begin_weight_update": "BeginWeightUpdateReqInput",
            "/end_weight_update": "EndWeightUpdateReqInput",
            "/update_weight_version": "UpdateWeightVersionReqInput",
            "/load_lora_adapter": "LoadLoRAAdapterReqInput",
            "/unload_lora_adapter": "UnloadLoRAAdapterReqInput",
            "/pause_generation": "PauseGenerationReqInput",
            "/continue_generation": "ContinueGenerationReqInput",
            "/release_memory_occupation": "ReleaseMemoryOccupationReqInput",
            "/resume_memory_occupation": "ResumeMemoryOccupationReqInput",
        },
    ),
    "lmdeploy": (
        ["serve/openai/protocol.py", "serve/openai/responses/protocol.py"],
        {
            "/v1/completions": "CompletionRequest",
            "/v1/chat/completions": "ChatCompletionRequest",
            "/v1/chat/completions response_format": "ResponseFormat",
            "/v1/responses": "ResponsesRequest",
            "/v1/embeddings": "EmbeddingsRequest",
            "/lmdeploy/pooling": "PoolingRequest",
            "/lmdeploy/generate": "GenerateReqInput",
            "/lmdeploy/abort_request": "AbortRequest",
            "/get_ppl": "PPLRequest",
            "/v1/encode": "EncodeRequest",
            "/update_weights": "UpdateParamsRequest",
            "/update_weights_from_distributed": "UpdateWeightsFromDistributedRequest",
            "/init_weights_update_group": "InitWeightsUpdateGroupRequest",
            "/destroy_weights_update_group": "DestroyWeightsUpdateGroupRequest",
        },
    ),
    "openai": (
        ["types/chat/completion_create_params.py", "types/**/[dr]e*_create_params.py"],
        {
            "/v1/chat/completions": "CompletionCreateParamsBase",
            "/v1/responses": "ResponseCreateParamsBase",
            "/v1/decisions": "DecisionCreateParams",
        },
    ),
}


def fields_of(classes, name):
    own = {
        line.target.id
        for line in classes[name].body
        if isinstance(line, ast.AnnAssign) and "ClassVar" not in ast.unparse(line.annotation)
    }
    bases = {ast.unparse(base).partition("[")[0] for base in classes[name].bases} & classes.keys()
    inherited = (fields_of(classes, base) for base in bases - {name})
    return {field for field in own if not field.startswith("_")}.union(*inherited)


def table(upstream, listed):
    """Words one upstream's part of the file."""
    lines = [f"[{upstream}]"]
    for route, fields in listed.items():
        lines += [f'"{route}" = """', *textwrap.wrap(" ".join(sorted(fields)) + '"""', 100)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    upstream, folder = sys.argv[1], Path(sys.argv[2])
    patterns, routes = SOURCES[upstream]
    files = [file for pattern in patterns for file in sorted(folder.glob(pattern))]
    nodes = (node for file in files for node in ast.parse(file.read_text()).body)
    classes = {node.name: node for node in nodes if isinstance(node, ast.ClassDef)}
    listed = {
        route: {field for name in names.split() for field in fields_of(classes, name)}
        for route, names in routes.items()
    }
    print(table(upstream, listed))
