"""Tensors that carry specs, their redistribution, the solver and the dispatcher."""
