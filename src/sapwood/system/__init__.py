"""The machine: files and their format versions, optional extras, the model hub, child processes."""
