"""What a header and a packet are. This package knows no protocol; `ibwire.headers` declares those."""
