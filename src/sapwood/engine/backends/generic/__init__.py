"""The prefix tree on any device, through the model's own `transformers` layers."""
