"""Images: their tokens, their embeddings, and the trial that a model must pass to take them."""
