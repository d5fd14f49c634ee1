"""`ibwire diff`: index two captures, pair their packets, and compare each pair field by field."""
