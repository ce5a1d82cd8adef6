"""What `torch.compile` and `torch.export` need of a jagged tensor."""
