"""KL divergence and the Wasserstein distance."""
