"""Tangent kinds, the registry, projection and rules. No concrete matrix type is known here."""
