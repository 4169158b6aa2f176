"""What every layer shares: records, protocols, errors and the registries."""
