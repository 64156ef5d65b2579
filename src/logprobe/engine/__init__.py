"""The engine: token ids in, arrays out."""
