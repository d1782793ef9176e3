"""The table of ATen's overloads, and the operators that need PyTorch or real tensors."""
