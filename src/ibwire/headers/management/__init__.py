"""Management datagrams (MADs). Each is a sequence of headers: the common one, its class's, and the attribute."""
