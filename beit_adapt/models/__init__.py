"""Backbones, heads, model folders and other projects' weights."""
