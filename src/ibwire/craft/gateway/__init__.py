"""The implementation of `ibwire.gateway`: translation of IP traffic between IPoIB and Ethernet."""
