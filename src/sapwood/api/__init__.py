"""The inference routes, in OpenAI's and Anthropic's dialects, for served models and for training episodes alike."""
