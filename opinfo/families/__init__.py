"""One table of entries for each family of ops."""
