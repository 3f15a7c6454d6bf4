"""The process group, its collectives and the two transports."""
