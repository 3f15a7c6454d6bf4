"""The init context, and deferred tensors: those of a lazy build, which are not made yet."""
