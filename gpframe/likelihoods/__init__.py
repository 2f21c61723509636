"""How observations scatter around the latent function."""
