"""The scenarios of `ibwire simulate`. Each is a module with a `Settings` and a `Model` class."""

SCENARIOS = ("credits", "pfc", "ecn", "reservation", "gateway")
