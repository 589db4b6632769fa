"""Thin wrappers around the operating system: the C library, /proc, cgroups, signals and descriptors."""
