"""GRPO on naming the next number, with a logprobe server as the sampler.

    logprobe serve HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32
    python examples/grpo.py

Each line has the step's mean reward, and the mean gap between the trainer's logprobs and the
server's. This needs torch and transformers.
"""

import argparse
import json
import random
import re

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from logprobe import Sample, TrainerClient

PROMPTS, GROUP, NEW_TOKENS = 8, 8, 4


def reward(text: str, answer: int) -> float:
    number = re.match(r"\s*(\d+)", text)
    return float(number is not None and int(number[1]) == answer)


def token_logprobs(
    model: torch.nn.Module, prompts: list[list[int]], samples: list[Sample]
) -> list[torch.Tensor]:
    """The trainer's logprob of each sampled token."""
    rows = [
        torch.tensor(prompt + sample.token_ids)
        for prompt, sample in zip(prompts, samples, strict=True)
    ]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)  # Padding on the right is unseen.
    first = min(map(len, prompts))
    logits = model(ids[:, :-1], logits_to_keep=ids.shape[1] - first, use_cache=False).logits
    chosen = logits.log_softmax(-1).gather(-1, ids[:, first:, None])[..., 0]
    return [
        own[len(prompt) - first : len(row) - first]
        for own, prompt, row in zip(chosen, prompts, rows, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a model to count on, by GRPO.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, weight_decay=0, fused=True)
    client, chance = TrainerClient(arguments.url), random.Random(0)

    for step in range(arguments.steps):
        version = client.push_weights(model, version=f"step-{step}")
        numbers = [chance.randint(10, 98) for _ in range(PROMPTS)]
        prompts = [tokenizer.encode(f"The number after {number} is") for number in numbers]
        groups = client.sample(prompts, n=GROUP, max_tokens=NEW_TOKENS, seed=step)
        rewards = torch.tensor(
            [
                [reward(sample.text, number + 1) for sample in group]
                for number, group in zip(numbers, groups, strict=True)
            ]
        )
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (
            rewards.std(1, keepdim=True) + 1e-4
        )

        samples = [sample for group in groups for sample in group]
        ours = token_logprobs(model, [prompt for prompt in prompts for _ in range(GROUP)], samples)
        gaps = [
            own - torch.from_numpy(sample.logprobs)
            for own, sample in zip(ours, samples, strict=True)
        ]
        # One update for each batch keeps every ratio at 1, so there is nothing to clip.
        ratios = torch.stack([gap.exp().mean() for gap in gaps])
        (-(ratios * advantages.flatten()).mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

        line = {
            "version": version,
            "reward": rewards.mean().item(),
            "gap": torch.cat(gaps).abs().mean().item(),
        }
        print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
