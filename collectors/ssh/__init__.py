"""Watches GPU hosts through ssh, with nothing installed on them."""
