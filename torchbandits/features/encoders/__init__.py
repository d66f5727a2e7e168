"""Pretrained encoders as feature maps."""
