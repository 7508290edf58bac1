"""`[[receivers]]`: sends alerts to Alertmanager, to webhooks and to Apprise's services.

`routing.py` queues each change to an alert in the transaction that stores the change. One `Sender`
for each receiver then empties that receiver's queue through a `Client` of its type.
"""
