"""What a running job shows in TensorBoard."""
