"""Saving and loading cells, in safetensors files."""
