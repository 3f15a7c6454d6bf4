"""Applies a plan to a model, and checks on the ranks while it runs."""
