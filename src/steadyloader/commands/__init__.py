"""The work of the commands. `cli` parses their arguments."""
