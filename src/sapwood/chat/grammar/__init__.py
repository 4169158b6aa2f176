"""The grammars that constrain a turn to a tool call or a schema."""
