"""Turns rules' findings into alerts, and alerts into notices.

`lifecycle` opens and closes alerts. `notifier` decides who is notified and when. `messages` words
the notices.
"""
