"""A whole classifier: feature weights, the network, the linear path, and their blend."""
