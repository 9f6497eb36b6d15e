"""A real JupyterLab on the loopback interface."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx

from support import LEVERBOOK


@contextmanager
def running_lab(home, env=None):
    """Yield the address of `leverbook lab`, started in `home`. Its token is t."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        f"--port={port}",
        "--IdentityProvider.token=t",
    ]
    # No news, update check or extension index: the server talks to nobody.
    options += [
        "--LabApp.news_url=None",
        "--LabApp.extension_manager=readonly",
        "--expose-app-in-browser",
    ]
    options += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    env = os.environ | (env or {}) | {"JUPYTER_CONFIG_DIR": str(home / "config")}
    with (home / "lab.log").open("w") as log:
        server = subprocess.Popen(
            [*LEVERBOOK, "lab", *options], cwd=home, env=env, stdout=log, stderr=log
        )
    address = f"http://127.0.0.1:{port}"
    try:
        while server.poll() is None:
            with suppress(httpx.TransportError):
                httpx.get(f"{address}/api", trust_env=False)
                break
            time.sleep(0.3)
        assert server.poll() is None, (home / "lab.log").read_text()
        yield address
    finally:
        server.terminate()
        server.wait(60)
