"""Running a scenario in a test, and a bare link to try flow control on."""

import io
from typing import NamedTuple

import ibwire
from ibwire.sim.network import Node, SimPacket, connect
from ibwire.sim.runner import run
from ibwire.sim.simulation import Simulation


class CapturedRun(NamedTuple):
    model: object
    data: bytes

    def read_frames(self, filter=""):
        return list(ibwire.read(io.BytesIO(self.data), filter=filter))

    def analyze(self, **options):
        return ibwire.analyze(io.BytesIO(self.data), **options)


def run_scenario(scenario, **settings):
    model = scenario.Model(scenario.Settings(**settings))
    run(model)
    return model


def capture_scenario(scenario, **settings):
    model, file = scenario.Model(scenario.Settings(**settings)), io.BytesIO()
    run(model, file, format="pcapng")
    return CapturedRun(model, file.getvalue())


def get_rows(model, key):
    (table,) = (table for table in model.build_outcome().tables if table.key == key)
    return table.rows


def get_events(model, kind):
    return [event for event in model.simulation.events if event.kind == kind]


class BlankPacket(SimPacket):
    def __init__(self, size, lane=0):
        self.size, self.lane = size, lane

    def build(self):
        raise AssertionError("a bare link has no tap")


class BufferingNode(Node):
    """Keeps arriving packets in its buffer until the test releases them."""

    def __init__(self, simulation, name):
        super().__init__(simulation, name)
        self.held, self.arrivals = [], []

    def receive(self, packet, port):
        self.held.append(packet)
        self.arrivals.append(self.simulation.now)

    def release_packets(self, count=None):
        released, self.held = self.held[:count], self.held[count:] if count is not None else []
        for packet in released:
            packet.release()


class Link:
    def __init__(self, cable, create_flow_control):
        self.simulation = Simulation(seed=1)
        self.near, self.far = BufferingNode(self.simulation, "near"), BufferingNode(self.simulation, "far")
        self.out, self.back = connect(self.near, self.far, cable, create_flow_control)

    def send(self, count, size, lane=0):
        for _ in range(count):
            self.out.send(BlankPacket(size, lane))

    def wait(self, time):
        self.simulation.run(self.simulation.now + time)
