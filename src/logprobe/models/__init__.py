"""From the files of a checkpoint to a program and its weights."""
