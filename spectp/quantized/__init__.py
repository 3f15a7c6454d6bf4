"""Quantised weights: each is held as its plain parts, cut alike, and run by its own library."""
