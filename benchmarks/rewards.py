"""Rewards for 8 answers of 64 tokens to each prompt of 256, against batched transformers.

python benchmarks/rewards.py [--prompts 16] [--runs 5] [--dtype bfloat16]
"""

import argparse
import tempfile

import torch
from common import MODEL, in_turns, launch
from transformers import AutoModelForSequenceClassification, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--dtype", default="bfloat16", help="That of transformers.")
    arguments = parser.parse_args()

    model = AutoModelForSequenceClassification.from_pretrained(
        MODEL, num_labels=1, dtype=arguments.dtype
    )
    ids = torch.randint(1000, 40000, (arguments.runs, arguments.prompts, 8, 320))
    ids[..., :256] = ids[:, :, :1, :256].clone()

    def ours(run: int) -> None:
        server.post("/pooling", input=ids[run].flatten(0, 1).tolist(), use_activation=False)

    @torch.inference_mode()
    def theirs(run: int) -> None:
        for batch in ids[run]:
            model(batch, use_cache=False)

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
        with launch(folder, "--dtype", "bfloat16") as server:
            print(in_turns(ours, theirs, arguments.runs))


if __name__ == "__main__":
    main()
