"""The init context, lazy models, the planner and `init_module`."""
