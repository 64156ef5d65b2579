"""Jobs over files: rows in, the same rows with more fields out."""
