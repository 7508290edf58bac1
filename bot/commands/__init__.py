"""The chat commands and buttons, shared by Slack, the terminal and HTTP. Each returns a `Card`.

`router` parses what was typed or pressed. `subcommands` is the table of `/gpus` subcommands.
"""
