"""Segmentation adaptation with cross-domain attention."""
