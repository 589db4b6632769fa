"""Give torch's workers their tasks sooner than torch would, where nothing can tell the difference.

Each batch still comes from the same worker, after the same batches, so it is the same.
"""
