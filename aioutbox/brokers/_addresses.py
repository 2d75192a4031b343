"""Which addresses a URL from an untrusted source may lead to."""

from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import TypeAlias

from aioutbox import ConfigurationError

Network: TypeAlias = str | IPv4Network | IPv6Network

# IPv4 addresses written as IPv6: the mapped form, and the prefix that NAT64 translates.
_HOLDS_IPV4 = (IPv6Network("::ffff:0:0/96"), IPv6Network("64:ff9b::/96"))
_IPV6_UNICAST = IPv6Network("2000::/3")
# `is_global` passes these, in some or all versions of Python.
_NOT_PUBLIC = (
    IPv4Network("168.63.129.16/32"),  # Azure's services for its own machines
    IPv4Network("192.0.0.0/24"),  # Protocol assignments
    IPv4Network("192.88.99.0/24"),  # 6to4 relays
    IPv4Network("224.0.0.0/4"),  # Multicast
    IPv6Network("2002::/16"),  # 6to4, which tunnels to any IPv4 address
    IPv6Network("3fff::/20"),  # Documentation
)


class AddressGuard:
    """Allows public addresses, and those in `allow_networks`."""

    def __init__(self, allow_networks: Iterable[Network]) -> None:
        names = [allow_networks] if isinstance(allow_networks, Network) else allow_networks
        try:
            self._allowed = [ip_network(str(name).strip()) for name in names]
        except (ValueError, TypeError) as error:
            raise ConfigurationError(
                f"allow_networks is not usable: {error}. Pass a list such as ['10.1.0.0/16']."
            ) from None

    def allows(self, host: str) -> bool:
        """Only an address in standard form can pass, because the system also dials `127.1`."""
        try:
            address = ip_address(host)
        except ValueError:
            return False
        if any(address in network for network in _HOLDS_IPV4):
            address = IPv4Address(address.packed[-4:])
        return _is_public(address) or any(address in network for network in self._allowed)


def _is_public(address: IPv4Address | IPv6Address) -> bool:
    return (
        address.is_global
        and (address.version == 4 or address in _IPV6_UNICAST)
        and not any(address in network for network in _NOT_PUBLIC)
    )
