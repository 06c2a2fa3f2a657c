"""One tensor, in each encoding that a file may hold it in."""
