"""What the services share through Redis. Internal."""
