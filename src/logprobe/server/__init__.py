"""The HTTP server. Dialects only translate: what two of them share lives below them."""
