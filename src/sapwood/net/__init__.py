"""HTTP and sockets: the one client, the servers' base, addresses and keys."""
