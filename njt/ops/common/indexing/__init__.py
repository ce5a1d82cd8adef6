"""From a user's indices to the rows of a buffer."""
