"""Accounts for every GPU's time, and writes the record of each run that ends."""
