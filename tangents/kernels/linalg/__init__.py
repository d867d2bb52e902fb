"""Dense factorisations and solves that every family of matrices builds on."""
