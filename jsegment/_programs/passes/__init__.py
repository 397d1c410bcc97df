"""Each file has a pass from jaxpr to jaxpr. `pipeline.py` gives their order."""
