"""The rules of the transport that take more than one packet to check. findings/rules.toml words them.

`requests` and `responses` compare a packet with those in the tracker's window, and no tap can fake what they find.
`history` has what also needs the absence of a packet as evidence, and so a lossless tap. `checker` applies all three.
"""
