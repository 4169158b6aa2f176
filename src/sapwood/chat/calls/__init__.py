"""How models write tool calls, and how those are read out of a reply."""
