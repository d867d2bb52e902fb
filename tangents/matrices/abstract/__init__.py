"""The matrix protocol, and the bases that types share."""
