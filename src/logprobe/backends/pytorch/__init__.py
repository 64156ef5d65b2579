"""The back end for GPUs: PyTorch for memory and plumbing, Triton for all that adds up."""
