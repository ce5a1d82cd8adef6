"""What is a view in dense PyTorch acts as one here: a change in place reaches its base."""
