"""Traces a model and works out its plan."""
