"""What the backends whose workers are processes have in common. `linux` and `portable` fill it in."""
