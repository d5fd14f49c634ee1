"""What packets mean together."""
