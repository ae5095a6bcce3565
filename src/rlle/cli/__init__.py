"""The command line: parse, call a workflow, print. Nothing here imports torch until a command runs."""
