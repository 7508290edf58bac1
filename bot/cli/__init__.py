"""The `gpuward` command line: `main.py` declares the commands, and the other modules run them.

A command imports its module only when it runs, so that `--help` starts quickly.
"""
