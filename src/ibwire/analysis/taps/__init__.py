"""The same traffic, seen at several taps.

`store` holds the packets, and `shares` divides them. `matching` finds which are the same, by what no hop rewrites.
From those, `clocks` aligns the taps, `losses` says what went missing between two of them, and `union` gives the
tracker each packet once. `detection` finds taps among files that were given as one capture.
"""
