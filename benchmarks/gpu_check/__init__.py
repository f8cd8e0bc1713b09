"""Check the GPU path, and time it beside the GPU's measured limits. See docs/gpu.md."""
