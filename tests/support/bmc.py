"""A BMC on loopback: Redfish over real HTTPS, sharing its accounts with the ipmitool stand-in."""

import base64
import json
import os
import ssl
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import trustme

from support import ipmitool

USER, PASSWORD = "auditor", "s3cret-Tr0ub4dor"


class FakeBmc:
    """`pages` maps paths to JSON, or to a string to redirect to."""

    def __init__(self, folder, pages, address):
        self.pages, self.address, self.requests = pages, address, []
        self.on_login = lambda: None
        self.ca_cert = str(folder / "ca.pem")
        self._state = folder / "bmc.json"
        tool = folder / "ipmitool"
        tool.write_text(f'#!/bin/sh\nexec "{sys.executable}" -IS "{ipmitool.__file__}" "$@"\n')
        tool.chmod(0o755)
        self.env = {"PATH": f"{folder}:{os.environ['PATH']}", "IPMITOOL_STATE": str(self._state)}
        users = {str(slot): ipmitool.new_user() for slot in range(1, 7)}
        users["2"]["name"] = "ADMIN"
        users["3"] = ipmitool.new_user(USER) | {"password": PASSWORD, "enabled": True}
        users["3"]["level"] = "ADMINISTRATOR"
        lan = {"1": "0.0.0.0", "8": address.partition(":")[0]}
        state = {"users": users, "lan": lan, "free_name": "", "shows_enable_status": True}
        state |= {"refuse": [], "ignore": [], "calls": [], "passwords": []}
        self._state.write_text(json.dumps(state))

    @property
    def state(self):
        return json.loads(self._state.read_text())

    def change(self, **changes):
        scratch = self._state.with_suffix(".new")
        scratch.write_text(json.dumps(self.state | changes))
        scratch.replace(self._state)

    def admits(self, header):
        name, _, password = base64.b64decode(header.removeprefix("Basic ")).decode().partition(":")
        wanted = {"name": name, "password": password, "enabled": True, "level": "ADMINISTRATOR"}
        return any(wanted.items() <= user.items() for user in self.state["users"].values())


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        bmc, login = self.server.bmc, self.headers.get("Authorization", "")
        bmc.requests.append((self.path, bool(login)))
        page = bmc.pages.get(self.path)
        status = 404 if page is None else 308 if isinstance(page, str) else 200
        if self.path.rstrip("/") != "/redfish/v1":
            status = status if bmc.admits(login) else 401
            bmc.on_login()
        body = json.dumps(page if status == 200 else {"error": {}}).encode()
        self.send_response(status)
        if status == 308:
            self.send_header("Location", page)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def vendor_pages(data, vendor):
    folder = data / "hardware" / "redfish"
    bios = json.loads(next(folder.glob(f"bios_{vendor}_*")).read_text())
    listing = folder / f"systems_{vendor}.json"
    # The Quanta dump comes without its list of systems.
    systems = {"Members": [{"@odata.id": "/redfish/v1/Systems/Self"}]}
    systems = json.loads(listing.read_text()) if listing.exists() else systems
    member = systems["Members"][0]["@odata.id"].rstrip("/")
    return {"/redfish/v1": {}, "/redfish/v1/Systems": systems, f"{member}/Bios": bios}


@contextmanager
def running_bmc(folder, pages, host="127.0.0.1", port=0):
    folder.mkdir(exist_ok=True)
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(host).configure_cert(tls)
    with ThreadingHTTPServer((host, port), _Handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.handle_error = lambda *_: None
        server.bmc = FakeBmc(folder, pages, f"{host}:{server.server_port}")
        authority.cert_pem.write_to_path(server.bmc.ca_cert)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.bmc
        finally:
            server.shutdown()
