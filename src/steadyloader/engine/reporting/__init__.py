"""What is known of a loader, and how its incidents get to the user."""
