from ibwire.bulk.fallback import crcs as crcs
from ibwire.bulk.fallback import sums as sums
from ibwire.bulk.fallback import walk as walk
