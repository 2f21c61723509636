"""The registry of kernels, likelihoods, means and solvers, and the expressions that name them."""
