"""Throwaway certificate authorities, as PEM files."""

from dataclasses import dataclass
from pathlib import Path

import trustme


@dataclass(frozen=True)
class Pair:
    cert: Path
    key: Path


class Authority:
    """`ca` is its own certificate. What it issues serves servers and clients alike."""

    def __init__(self, directory, name="ca"):
        self._authority = trustme.CA()
        self._stem = Path(directory) / name
        self._issued = 0
        self.ca = Path(f"{self._stem}.crt")
        self._authority.cert_pem.write_to_path(self.ca)

    def issue(self, *names, **options):
        """A certificate for these host names and IP addresses; loopback's if none is given."""
        leaf = self._authority.issue_cert(*(names or ("localhost", "127.0.0.1")), **options)
        self._issued += 1
        pair = Pair(*(Path(f"{self._stem}-{self._issued}.{kind}") for kind in ("crt", "key")))
        leaf.cert_chain_pems[0].write_to_path(pair.cert)
        leaf.private_key_pem.write_to_path(pair.key)
        return pair
