"""The steps of `ibwire rewrite`. Each takes a decoded packet and gives one, or None to drop it."""
