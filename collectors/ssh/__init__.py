"""Reading machines through ssh, with nothing installed on them."""
