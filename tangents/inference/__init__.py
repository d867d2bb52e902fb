"""From a prior and data to a posterior. It works on means and matrices, not distributions."""
