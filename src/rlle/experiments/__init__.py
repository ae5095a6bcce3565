"""Whole protocols, built from the workflows."""
