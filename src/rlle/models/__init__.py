"""Backbones, the ensemble, feature extraction and checkpoints."""
