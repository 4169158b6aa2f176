"""Recurrent and convolutional layers over a prefix tree. Each kind is one file, listed in `interception.py`."""
