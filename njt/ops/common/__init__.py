"""What the rules share. Nothing here registers a rule, or imports a module that does."""
