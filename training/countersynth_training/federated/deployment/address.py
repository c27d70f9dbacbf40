"""Where a coordinator is, as users type it."""

import re
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from napari_countersynth.errors import InputError

DEFAULT_PORT = 9092


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read HOST or HOST:PORT, with or without https://."""
        problem = InputError(f"'{text}' is not an address. Write it like fl.example.org:9092, 10.0.0.5 or [::1]:9092.")
        try:
            parts = urlsplit("//" + text.strip().lower().removeprefix("https://").removesuffix("/"))
            address = cls(parts.hostname or "", DEFAULT_PORT if parts.port is None else parts.port)
        except ValueError:
            raise problem from None
        is_host = address.ip or re.fullmatch(r"[a-z0-9_-]+(\.[a-z0-9_-]+)*", address.host)
        if not is_host or not address.port or any((parts.path, parts.query, parts.fragment, parts.username)):
            raise problem
        return address

    @property
    def ip(self) -> IPv4Address | IPv6Address | None:
        """None for a name."""
        try:
            return ip_address(self.host)
        except ValueError:
            return None

    @property
    def listening(self) -> Self:
        """What to bind so that sites reach this address. A trial on loopback stays off the network."""
        if self.host == "localhost":
            return self._replace(host="127.0.0.1")
        if self.ip and self.ip.is_loopback:
            return self
        return self._replace(host="::" if isinstance(self.ip, IPv6Address) else "0.0.0.0")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
