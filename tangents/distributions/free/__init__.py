"""Free parameters, and which parts of a model must stay valid."""
