"""Times rp_jax beside its peers in one run: python -m experiments.benchmarks --help"""
