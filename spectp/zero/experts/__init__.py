"""Expert parallelism: each rank keeps whole experts, and tokens travel to them.

`finding.py` picks the modules that hold experts, `conventions.py` reads the arguments that they are
called with, and `layer.py` takes those calls over. `exchange.py` then sends the rows to their
experts and back, along a `Route`.
"""
