"""The writer process that does a recorder's disk work, and the ring and the socket that lead to it."""
