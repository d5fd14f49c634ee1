"""The same traffic, seen at several taps.

`store` holds the packets, and `shares` divides them. `matching` finds which are the same, by what no hop rewrites.
From those, `lags` compares two clocks and `clocks` aligns them all; `losses` says what went missing between two taps,
and `changes` what was queued or rewritten; and `union` gives the tracker each packet once. `detection` finds taps among
files that were given as one capture.
"""
