"""An InfiniBand fabric, rebuilt from its management traffic or from the output of `ibnetdiscover`."""

# `discovery` drives these steps: `taps` reads the captures, `columns` the MADs of each table, `pairing` joins replies
# with their queries, `mads` parses them, `matcher` follows the transactions and finds their nodes, `attributes` and
# `ibnetdiscover` update the `state`, `checks` looks for faults in it, and `fabric` is the result.

from ibwire.fabric.discovery import topology
from ibwire.fabric.fabric import Fabric
from ibwire.fabric.model import Edge, Link, Node, Port, SubnetManager, Vertex
from ibwire.fabric.routes import Hop, Route

__all__ = ["Edge", "Fabric", "Hop", "Link", "Node", "Port", "Route", "SubnetManager", "Vertex", "topology"]
