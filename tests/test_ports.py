import subprocess
import sys

from tests.ports import reserve_port
from tests.servers import ROOT

SCRIPT = """
from tests import ports
ports._candidate_ports = iter(range(10_000, 30_000))
print(*(ports.reserve_port() for _ in range(50)), flush=True)
input()
"""


def test_concurrent_processes_reserve_disjoint_ports():
    options = {"cwd": ROOT, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([sys.executable, "-c", SCRIPT], **options) as first,
        subprocess.Popen([sys.executable, "-c", SCRIPT], **options) as second,
    ):
        ports = [int(port) for child in (first, second) for port in child.stdout.readline().split()]
        ports.append(reserve_port())
        for child in first, second:
            child.communicate("\n")
    assert len(set(ports)) == 101
