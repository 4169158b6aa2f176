"""HTTP and sockets: the shared client, the base of every server, addresses and API keys."""
