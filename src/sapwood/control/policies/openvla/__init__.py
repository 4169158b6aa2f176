"""OpenVLA and token-based OpenVLA-OFT, read from their published folders."""
