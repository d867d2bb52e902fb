"""Benchmarks and accuracy tables. Run them with `make bench` and `make accuracy`."""
