"""Get each rank's place into a training framework's own checkpoints, with no change to the script."""
