"""Readers of data files, and the rows that they give."""
