"""A name with several addresses, for processes whose /etc has these files mounted over its own."""

import os

from .models import write_files

_SIZE = 4096


class HostsFile:
    def __init__(self, folder):
        # No other source is asked, so a name that is not here is not looked up on any network.
        texts = {"hosts": "", "host.conf": "multi on\n", "nsswitch.conf": "passwd: files\nhosts: files\n"}
        folder = write_files(folder / "etc", texts)
        self.files = {f"/etc/{name}": folder / name for name in texts if os.path.exists(f"/etc/{name}")}
        self.set("nothing", [])

    def set(self, name, addresses):
        """In one write of a fixed size, so that no reader finds the file empty."""
        text = "127.0.0.1 localhost\n" + "".join(f"{address} {name}\n" for address in addresses)
        with self.files["/etc/hosts"].open("r+") as file:
            file.write(text.ljust(_SIZE, "\n"))
        self.addresses = list(addresses)
