"""Logits processors for the test servers."""

import time


class Script:
    def __init__(self, tokens):
        self.tokens = tokens

    def __call__(self, output, logits):
        if len(output) < len(self.tokens):
            logits[self.tokens[len(output)]] += 1000
        return logits


def repeat_first(prompt, output, logits):
    logits[prompt[0]] += 1000
    return logits


def broken(output, logits):
    raise ZeroDivisionError("on purpose")


def broken_later(output, logits):
    return logits if len(output) < 3 else 1 / 0


def stuck(output, logits):
    time.sleep(600)


def slow(output, logits):
    time.sleep(0.02)
    return logits
