"""What runs on a GPU node. It observes and publishes; it never judges."""
