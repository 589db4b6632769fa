"""The iterators that stand in for torch's. They put the engine's parts together."""
