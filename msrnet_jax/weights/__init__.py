"""Loading, saving and converting weights, in the native safetensors format and in each known PyTorch key layout."""
