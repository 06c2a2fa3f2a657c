"""From a difference to a finding: the nodes, the cause and the remedy."""
