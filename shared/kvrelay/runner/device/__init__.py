"""Steps on the Triton backend, where the host launches work and does not wait for it."""
