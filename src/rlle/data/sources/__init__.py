"""Sources of images: folders, globs, pipes, tables, arrays and archives."""
