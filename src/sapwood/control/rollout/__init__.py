"""Plays an action policy's episodes in a batched environment."""
