"""The one lifecycle that every rule's alerts share."""
