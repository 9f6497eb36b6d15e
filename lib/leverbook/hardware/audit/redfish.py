"""Read a BIOS's settings from its BMC. Only GET is ever sent, and only to that one address."""

from __future__ import annotations

import json
import re
import ssl
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import httpx

from leverbook.errors import InputError
from leverbook.hardware.audit.bios import Bios

TIMEOUT = httpx.Timeout(30, connect=5)
MAX_REDIRECTS = 3
MAX_PAGES = 64
MAX_PAGE_BYTES = 32 * 2**20
_HEADERS = {"Accept": "application/json", "OData-Version": "4.0"}
# Such as CPU009, which means nothing without the attribute registry.
_OPAQUE = re.compile(r"[A-Z]{2,}\d[0-9A-Z]+")
_HOST = re.compile(r"([\w-]{1,63}(\.|$))+|[\da-fA-F.]*:[\da-fA-F:.]+")


class RedfishError(Exception):
    """The message names the BMC, the cause and the remedy."""


class LoginRefused(RedfishError):
    pass


class _Missing(RedfishError):
    pass


def base_url(address: str) -> httpx.URL:
    """Turn a name or address, perhaps with a port, into an HTTPS origin."""
    if "@" in address:
        # Not repeated, since it may hold a password.
        raise InputError("--bmc-host takes no credentials; use --bmc-user and BMC_PASSWORD.")
    text = address.strip()
    if text.count(":") > 1 and "/" not in text and "[" not in text:
        text = f"[{text}]"
    with suppress(httpx.InvalidURL, UnicodeError):
        url = httpx.URL(text if "://" in text else f"https://{text}")
        if url.scheme == "https" and _HOST.fullmatch(url.host) and 0 < (url.port or 443) < 2**16:
            return url.copy_with(raw_path=b"/", fragment=None)
    raise InputError(f"--bmc-host {address}: is not an HTTPS address; write NAME or NAME:PORT.")


def tls_context(ca_cert: str | None, insecure: bool) -> ssl.SSLContext:
    if ca_cert and insecure:
        raise InputError("--ca-cert verifies the BMC and --insecure does not; give one of them.")
    try:
        context = ssl.create_default_context(cafile=ca_cert)
    except OSError as error:
        raise InputError(
            f"{ca_cert}: is no usable certificate ({error.strerror}); give a PEM file."
        ) from None
    if insecure:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _attributes(page: dict[str, Any]) -> dict[str, Any]:
    """Return a Bios page's settings. OpenBMC's page has none, and iLO 4's are at its top level."""
    is_standard = "Attributes" in page or str(page.get("@odata.type")).startswith("#Bios.")
    return dict(page.get("Attributes") or {}) if is_standard else page


class Redfish:
    """One BMC."""

    def __init__(self, address: str, tls: ssl.SSLContext) -> None:
        self.address, self._origin, self._tls = address, base_url(address), tls

    def greet(self) -> None:
        """Settle reachability and TLS before any credential is sent or made."""
        with self._client(None) as client, suppress(LoginRefused):
            self._get(client, "/redfish/v1")

    def read_bios(self, user: str, password: str) -> Bios:
        with self._client((user, password)) as client:
            try:
                # A GPU baseboard is a system too, and has no BIOS.
                for system in self._members(client, "/redfish/v1/Systems"):
                    with suppress(_Missing):
                        page = self._bios_page(client, system)
                        if attributes := _attributes(page):
                            return Bios(attributes, self._display_names(client, page, attributes))
            except (LookupError, TypeError, AttributeError, ValueError):
                raise self._error(
                    "its answer is not in Redfish's form; check the address"
                ) from None
        raise self._error("it shows no BIOS settings; its licence may not include them")

    def _members(self, client: httpx.Client, path: str) -> Iterator[str]:
        """Yield the links of a collection, which may come in several pages."""
        for _ in range(MAX_PAGES):
            page = self._get(client, path)
            yield from (member["@odata.id"] for member in page["Members"])
            if not (path := page.get("Members@odata.nextLink", "")):
                return

    def _bios_page(self, client: httpx.Client, system: str) -> dict[str, Any]:
        try:
            return self._get(client, system.rstrip("/") + "/Bios")
        except _Missing:
            # Redfish has not always fixed this path, so older BMCs give their own in a link.
            if link := self._get(client, system).get("Bios"):
                return self._get(client, link["@odata.id"])
            raise

    def _display_names(
        self, client: httpx.Client, page: dict[str, Any], attributes: dict[str, Any]
    ) -> dict[str, str]:
        if 2 * sum(bool(_OPAQUE.fullmatch(name)) for name in attributes) > len(attributes):
            with suppress(RedfishError, LookupError, TypeError, ValueError):
                places = self._registry(client, page["AttributeRegistry"])["Location"]
                # There is one for each language, and some are only on the maker's web site.
                served = [place for place in places if place.get("Uri")]
                place = max(served, key=lambda place: place.get("Language", "").startswith("en"))
                entries = self._get(client, place["Uri"])["RegistryEntries"]["Attributes"]
                return {e["AttributeName"]: str(e.get("DisplayName") or "") for e in entries}
        return {}

    def _registry(self, client: httpx.Client, name: str) -> dict[str, Any]:
        """Return the page that says where a registry is. Its path need not end in its name."""
        with suppress(_Missing):
            return self._get(client, f"/redfish/v1/Registries/{name}")
        for link in self._members(client, "/redfish/v1/Registries"):
            page = self._get(client, link)
            if name == page.get("Id") or name.startswith(page.get("Registry") or "\0"):
                return page
        raise LookupError(name)

    def _client(self, login: tuple[str, str] | None) -> httpx.Client:
        # A site's proxy has no business with a BMC's password.
        return httpx.Client(auth=login, verify=self._tls, timeout=TIMEOUT, trust_env=False)

    def _get(self, client: httpx.Client, path: str) -> dict[str, Any]:
        url = self._origin
        for _ in range(1 + MAX_REDIRECTS):
            try:
                url = url.join(path)
            except (httpx.InvalidURL, ValueError):
                raise self._error(f"its link {path!r:.80} is no address; check the BMC") from None
            if (url.scheme, url.netloc) != (self._origin.scheme, self._origin.netloc):
                raise self._error(f"it points to {url.scheme}://{url.host}, which is not followed")
            response, body = self._send(client, url)
            if not response.has_redirect_location:
                break
            path = response.headers["location"]
        if response.status_code == 403 and b"PasswordChangeRequired" in body:
            raise self._error("the account must change its password; do that on the BMC's page")
        if response.status_code in (401, 403):
            raise self._error("it refused the login; check the user and password", LoginRefused)
        if not response.is_success:
            kind = _Missing if response.status_code in (400, 404, 405, 501) else RedfishError
            remedy = "try again later" if response.status_code == 503 else "turn Redfish on"
            raise self._error(f"{url.path} gave HTTP {response.status_code}; {remedy}", kind)
        with suppress(ValueError, RecursionError):
            if isinstance(page := json.loads(body), dict):
                return page
        raise self._error(f"{url.path} is not a Redfish page; check the address")

    def _send(self, client: httpx.Client, url: httpx.URL) -> tuple[httpx.Response, bytearray]:
        try:
            with client.stream("GET", url, headers=_HEADERS) as response:
                body = bytearray()
                for piece in response.iter_bytes():
                    body += piece
                    if len(body) > MAX_PAGE_BYTES:
                        limit = f"{MAX_PAGE_BYTES / 2**20:g} MiB"
                        raise self._error(f"{url.path} is over {limit}; check the address")
                return response, body
        except httpx.HTTPError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                cause = str(error).partition("failed: ")[2].partition(" (_ssl")[0].rstrip(".")
                raise self._error(
                    f"its certificate is not trusted ({cause}); give its authority with "
                    "--ca-cert FILE, or accept any certificate with --insecure"
                ) from None
            cause = str(error) or type(error).__name__
            raise self._error(f"it does not answer ({cause}); check the address") from None

    def _error(self, text: str, kind: type[RedfishError] = RedfishError) -> RedfishError:
        return kind(f"BMC {self.address}: {text}.")
