"""Normal approximations to the latent values under a non-Gaussian likelihood, by way of the Gaussian solvers.

Each is the posterior of a Gaussian regression on pseudo-observations, one for each row, with noise of their own.
Laplace's approximation gives the evidence that hyperparameters are learnt from. A variational fit then refines it
into the posterior that predicts.
"""
