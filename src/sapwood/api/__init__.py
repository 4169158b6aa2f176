"""The OpenAI-compatible routes, for served models and for training episodes alike."""
