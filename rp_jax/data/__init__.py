"""Reading files, the papers' data sets, and batching."""
