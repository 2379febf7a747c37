"""Networks built on the layers."""
