"""The server and the sites as state machines over bytes. Neither knows the network."""
