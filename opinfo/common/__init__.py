"""Sample generators and entry defaults that several families share. No entries are here."""
