"""Find the samples that stand out from the others, for `scan` and `replay`."""
