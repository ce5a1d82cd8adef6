"""Every private PyTorch name that njt uses. tests/private_torch pins each one."""
