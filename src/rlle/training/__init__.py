"""Fitting heads on features, and finetuning them with the backbone."""
