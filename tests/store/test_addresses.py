"""Which of its addresses a host gives to the others. Nothing is sent; `tests/store/nfs/` connects real hosts."""

import pytest

from mindformers_ckpt import StorageError
from mindformers_ckpt.store import addresses
from mindformers_ckpt.store.addresses import named_interfaces, own_address

INTERFACES = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "nic10": "10.0.10.5", "nic1": "10.0.1.5", "ib0": "10.9.0.5"}
VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME")


@pytest.fixture(autouse=True)
def routes(monkeypatch):
    """A Debian host, whose own name leads to loopback."""
    routes = {"master": "10.9.0.5"}
    for name in (*VARIABLES, "MFCKPT_ADDRESS", "MASTER_ADDR", "MS_SCHED_HOST"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(addresses, "_interfaces", lambda: INTERFACES)
    monkeypatch.setattr(addresses, "_address_towards", lambda host: routes.get(host, "127.0.1.1"))
    return routes


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("nic1", ["nic1", "nic10"]),
        ("=nic1", ["nic1"]),
        ("ib,nic", ["ib0", "nic10", "nic1"]),
        ("^lo,docker", ["nic10", "nic1", "ib0"]),
        ("^=nic1,lo", ["docker0", "nic10", "ib0"]),
        ("", []),
    ],
)
def test_interfaces_are_named_as_for_nccl(setting, expected):
    assert named_interfaces(setting, list(INTERFACES)) == expected


@pytest.mark.parametrize("variable", VARIABLES)
def test_the_users_word_comes_first_then_the_jobs_interface_then_the_route_to_its_leader(monkeypatch, variable):
    monkeypatch.setenv("MASTER_ADDR", "master")
    assert own_address() == "10.9.0.5"
    monkeypatch.setenv(variable, "nic1")
    assert own_address() == "10.0.1.5"
    monkeypatch.setenv("MFCKPT_ADDRESS", "127.0.0.5")
    assert own_address() == "127.0.0.5"


def test_loopback_is_never_chosen(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "this-host")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert own_address() == "10.0.10.5"
    monkeypatch.setattr(addresses, "_interfaces", lambda: {"lo": "127.0.0.1"})
    with pytest.raises(StorageError, match="MFCKPT_ADDRESS"):
        own_address()
