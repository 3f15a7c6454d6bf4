"""What each kind of module allows in each mode."""
