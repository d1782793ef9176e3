"""What each device can do, as data."""
