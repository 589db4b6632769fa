"""The iterators that take the place of torch's, and their workers. Begin with `core`."""
