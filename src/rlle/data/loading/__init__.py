"""From items to batches of pixels. `Loader` is the way in, and decodes on `threads.py` or in `processes.py`."""
