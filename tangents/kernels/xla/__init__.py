"""Steering JAX and XLA: primitives, lasting derivative rules, and ways round their faults."""
