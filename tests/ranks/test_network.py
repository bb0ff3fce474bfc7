"""gloo is kept off loopback in a job with several machines. The machine is a mock, and no socket is opened."""

import os
import socket
from types import SimpleNamespace
from unittest import mock

import pytest

from blurr_mp.engines.ranks import network

INTERFACES = {"lo": "127.0.0.1", "docker0": "192.0.2.1", "eth0": "198.51.100.2", "ib0": "203.0.113.2"}
HOSTS = {"first": "203.0.113.1", "debian": "127.0.1.1", "well-named": "198.51.100.2"}
JOB = {"MASTER_ADDR": "first", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"}


def resolve(host, *args, **kwargs):
    if host not in HOSTS:
        raise socket.gaierror
    return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (HOSTS[host], 0))]


def chosen_on(host, **environment):
    sockets = mock.MagicMock(AF_INET=socket.AF_INET, getaddrinfo=resolve, gethostname=lambda: host)
    sockets.socket().__enter__().getsockname.return_value = (INTERFACES["ib0"], 0)
    addresses = {name: [SimpleNamespace(family=socket.AF_INET, address=at)] for name, at in INTERFACES.items()}
    states = dict.fromkeys(INTERFACES, SimpleNamespace(isup=True))
    machine = SimpleNamespace(net_if_addrs=lambda: addresses, net_if_stats=lambda: states)
    with (
        mock.patch.multiple(network, socket=sockets, psutil=machine),
        mock.patch.dict(os.environ, JOB | environment, clear=True),
    ):
        network.choose_gloo_interface()
        return os.environ.get("GLOO_SOCKET_IFNAME")


@pytest.mark.parametrize("host", ["debian", "unknown"])
def test_the_route_to_the_first_machine_decides(host):
    assert chosen_on(host) == "ib0"


def test_the_first_machine_follows_nccl_or_says_what_it_took():
    assert chosen_on("debian", MASTER_ADDR="debian", NCCL_SOCKET_IFNAME="ib") == "ib0"
    assert chosen_on("debian", MASTER_ADDR="debian", NCCL_SOCKET_IFNAME="^eth,lo") == "ib0"
    with pytest.warns(UserWarning, match="interface eth0.*set GLOO_SOCKET_IFNAME"):
        assert chosen_on("debian", MASTER_ADDR="debian") == "eth0"


def test_what_works_is_left_alone():
    assert chosen_on("well-named") is None
    assert chosen_on("debian", LOCAL_WORLD_SIZE="4") is None
    assert chosen_on("debian", MASTER_ADDR="127.0.0.1") is None
    assert chosen_on("debian", GLOO_SOCKET_IFNAME="eth0") == "eth0"
