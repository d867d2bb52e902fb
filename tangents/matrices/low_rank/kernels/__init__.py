"""A low-rank matrix plus a diagonal one, which may vanish."""
