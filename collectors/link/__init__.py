"""The link: the connection that carries events to the bot, and requests back to a collector.

A collector on another machine uses a WebSocket (`websocket.py`) or NATS (`nats/`). The bot's ends
of those links are in `bot.http` and `bot.nats`.
"""
