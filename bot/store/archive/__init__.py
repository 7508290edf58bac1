"""The archive: ended runs, GPU time and past alerts, in a database of their own.

The main database is checked in full at each start, and is copied into memory for an upgrade or when
its disk fails, so it must stay small. The archive may hold gigabytes. It is opened on first use,
is never read as a whole, and is used from one thread, so that no query can delay an alert.
"""
