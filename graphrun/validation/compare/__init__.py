"""How far apart two results are, and how far apart rounding alone could put them."""
