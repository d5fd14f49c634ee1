import pytest

import ibwire.scapy


@pytest.fixture
def installed():
    ibwire.scapy.install()
    yield
    ibwire.scapy.uninstall()
