"""Finds the start of a marker or a stop string at the end of a text that is still growing."""

import sys


def partial_match(text: str, marker: str, most: int = sys.maxsize) -> int:
    """The length of the longest end of `text` that could grow into `marker`."""
    start = text.find(marker[0], max(0, len(text) - min(len(marker) - 1, most)))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return 0 if start < 0 else len(text) - start
