"""The sampler's indices, on their way to the workers."""
