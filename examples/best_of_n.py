"""Best-of-n with a policy and a reward model in one server.

logprobe serve HuggingFaceTB/SmolLM2-135M-Instruct cross-encoder/ms-marco-MiniLM-L6-v2
python examples/best_of_n.py "Why is the sky blue?"
"""

import argparse
import json
import urllib.request
from typing import Any


def post(url: str, **body: Any) -> Any:
    headers = {"Content-Type": "application/json"}
    with urllib.request.urlopen(
        urllib.request.Request(url, json.dumps(body).encode(), headers)
    ) as reply:
        return json.load(reply)


def main() -> None:
    parser = argparse.ArgumentParser(description="Sample answers and list them by reward.")
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("-n", type=int, default=8)
    arguments = parser.parse_args()

    # With no `model`, each route takes the first model that can do its task.
    question = {"role": "user", "content": arguments.question}
    sampling = {"n": arguments.n, "max_tokens": 48, "seed": 0}
    choices = post(f"{arguments.url}/v1/chat/completions", messages=[question], **sampling)[
        "choices"
    ]
    answers = [choice["message"]["content"] for choice in choices]

    conversations = [[question, {"role": "assistant", "content": answer}] for answer in answers]
    rewards = [
        item["score"][0]
        for item in post(f"{arguments.url}/v1/reward", messages=conversations)["data"]
    ]
    for reward, answer in sorted(zip(rewards, answers, strict=True), reverse=True):
        print(f"{reward:7.3f}  {answer!r}")


if __name__ == "__main__":
    main()
