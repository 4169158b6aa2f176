"""A learnt simulator to train in."""
