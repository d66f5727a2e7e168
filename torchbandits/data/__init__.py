"""Users' tables, images and logs, as checked tensors."""
