"""`python -m jax_fused report`: what a device shows of the kernels, in a file that can be sent."""
