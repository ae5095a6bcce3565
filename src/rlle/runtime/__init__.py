"""Devices, files, downloads and progress."""
