"""The errors that spectp raises."""


class ShardError(ValueError, RuntimeError):
    """A spec, plan or argument does not fit the tensor, model or group it was given for."""


class RankError(RuntimeError):
    """Another rank died, stalled, or is not doing what this one does."""
