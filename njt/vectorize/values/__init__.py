"""The values that exist only inside a scope. Each one's type says whose data it holds."""
