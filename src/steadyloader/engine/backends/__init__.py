"""The ways of running workers. Each gives the core the same interface."""
