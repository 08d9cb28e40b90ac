"""What PyTorch's tensors, modules and optimizers are made of. Nothing here imports it early."""
