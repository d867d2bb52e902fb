"""Input as users bring it, read as arrays and matrices."""
