"""torch.library ops on plain tensors, each with a reference, a fake and a derivative."""
