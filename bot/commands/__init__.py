"""What people can ask for. Answers are plain values that any chat can render."""
