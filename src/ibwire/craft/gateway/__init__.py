"""Translation between IPoIB and Ethernet, as a gateway forwards IP."""
