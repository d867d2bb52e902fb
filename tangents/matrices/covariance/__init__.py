"""Any matrix as a covariance: its factor, its checks and its density."""
