"""The base model: loading it, its linear layers and adapters, its vocabulary and its image encoder."""
