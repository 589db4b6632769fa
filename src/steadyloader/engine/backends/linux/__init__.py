"""Workers as Linux processes, which can be examined when they crash or stall."""
