"""What the bot says of the past: ended runs, the report of GPU time, and its weekly digest."""
