"""logprobe: exact log-probabilities, served fast. Its modules are not a public interface."""
