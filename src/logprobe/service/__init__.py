"""The one door to the engine: loaded models, validation, tokenizing, and jobs."""
