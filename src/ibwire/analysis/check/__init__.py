"""Checks that each packet is well formed, with good CRCs."""
