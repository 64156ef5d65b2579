"""Reasoning and tool calls in an assistant's output: their formats, and the one parser."""
