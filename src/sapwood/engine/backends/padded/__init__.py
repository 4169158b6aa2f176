"""Right-padded rows with no prefix sharing, for any architecture."""
