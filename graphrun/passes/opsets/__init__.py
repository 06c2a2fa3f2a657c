"""Taking a node from one version of its op to the next."""
