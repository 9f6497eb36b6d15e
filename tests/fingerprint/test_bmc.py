import os
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

from leverbook import InputError
from leverbook.hardware.audit import Bmc, ipmi, load_profile, redfish
from leverbook.hardware.audit.bios import read_setting
from leverbook.hardware.audit.bmc import ask_password, close_leftover_account
from leverbook.hardware.audit.redfish import base_url
from support.amd_node import wait_until
from support.bmc import PASSWORD, USER, running_bmc, vendor_pages

SLOT = "4"
pytestmark = pytest.mark.slow


@pytest.fixture
def serve(data, tmp_path, monkeypatch):
    monkeypatch.setenv("BMC_PASSWORD", PASSWORD)
    with ExitStack() as stack:

        def start(vendor="dell", **where):
            bmc = stack.enter_context(running_bmc(tmp_path, vendor_pages(data, vendor), **where))
            for name, value in bmc.env.items():
                monkeypatch.setenv(name, value)
            return bmc

        yield start


def read(bmc):
    return Bmc(bmc.address, USER, ca_cert=bmc.ca_cert).read(["node01"])


def borrowing(bmc):
    return Bmc(bmc.address, create_account=True, ca_cert=bmc.ca_cert)


def assert_revoked(bmc):
    user = bmc.state["users"][SLOT]
    assert (user["name"], user["enabled"], user["ipmi"]) == ("leverbook", False, False)


@pytest.mark.parametrize(
    ("vendor", "count"),
    [("dell", 195), ("hpe", 277), ("lenovo", 348), ("supermicro", 379), ("quanta", 87)],
)
def test_each_vendor_over_https(serve, vendor, count):
    bmc = serve(vendor)
    reading = read(bmc)
    assert (len(reading.bioses["node01"].attributes), reading.warnings) == (count, [])
    assert bmc.requests[0] == ("/redfish/v1", False)
    assert bmc.state["calls"] == []


def test_tls_is_verified_before_any_password_is_sent(serve):
    bmc = serve()
    with pytest.raises(InputError, match=r"not trusted.*--ca-cert.*--insecure"):
        Bmc(bmc.address, USER).check(["node01"], on_this_machine=True)
    assert "--ca-cert" in Bmc(bmc.address, create_account=True).read(["node01"]).warnings[0]
    assert bmc.requests == [] and bmc.state["passwords"] == []
    assert Bmc(f"https://{bmc.address}/redfish/v1", USER, insecure=True).read(["node01"]).bioses


def test_a_wrong_password_is_tried_once(serve, monkeypatch):
    bmc = serve()
    monkeypatch.setenv("BMC_PASSWORD", "wrong")
    assert "refused the login" in read(bmc).warnings[0]
    assert sum(with_login for _, with_login in bmc.requests) == 1


def test_redirects_baseboards_and_bare_attributes(serve):
    bmc = serve()
    members = [{"@odata.id": f"/redfish/v1/Systems/{name}/"} for name in ("HGX_Baseboard_0", 1)]
    bmc.pages = {"/redfish/v1": "/redfish/v1/", "/redfish/v1/": {}}
    bmc.pages["/redfish/v1/Systems"] = {"Members": members}
    bmc.pages["/redfish/v1/Systems/1/Bios"] = {"ProcTurbo": "Enabled"}
    assert read(bmc).bioses["node01"].attributes == {"ProcTurbo": "Enabled"}
    bmc.pages["/redfish/v1/Systems"] = {"Members": [{"@odata.id": "/a\tb"}]}
    assert "is no address" in read(bmc).warnings[0]
    bmc.pages["/redfish/v1/Systems"] = {"Members": 3}
    assert "not in Redfish's form" in read(bmc).warnings[0]


def test_links_and_pages_are_followed_as_redfish_specifies(serve):
    bmc = serve()
    english = {"Attributes": [{"AttributeName": "CPU009", "DisplayName": "SMT Control"}]}
    places = [{"Language": "en", "PublicationUri": "x"}, {"Language": "ja", "Uri": "/ja"}]
    bmc.pages = {
        "/redfish/v1": {},
        "/redfish/v1/Systems": {"Members": [], "Members@odata.nextLink": "/more?$skip=1"},
        "/more?$skip=1": {"Members": [{"@odata.id": "/system"}]},
        "/system": {"Bios": {"@odata.id": "/firmware"}},
        "/firmware": {"Attributes": {"CPU009": "Enable"}, "AttributeRegistry": "Bios7.1.0.2"},
        "/redfish/v1/Registries": {"Members": [{"@odata.id": "/3"}]},
        "/3": {"Registry": "Bios7.1.0", "Location": [*places, {"Language": "en-US", "Uri": "/en"}]},
        "/en": {"RegistryEntries": english},
    }
    setting = read_setting(load_profile("os").knobs["smt"], read(bmc).bioses["node01"])
    assert (setting.attribute, setting.value) == ("CPU009", "on")


def test_openbmcs_page_without_settings_is_not_read_as_a_bios(serve):
    bmc = serve()
    page = {"@odata.type": "#Bios.v1_1_0.Bios", "Name": "BIOS Configuration", "Id": "BIOS"}
    bmc.pages[next(path for path in bmc.pages if path.endswith("Bios"))] = page
    reading = read(bmc)
    assert not reading.bioses and "shows no BIOS settings" in reading.warnings[0]


def test_a_page_past_the_limit_is_not_read(serve, monkeypatch):
    monkeypatch.setattr(redfish, "MAX_PAGE_BYTES", 2000)
    assert "Bios is over" in read(serve()).warnings[0]


def test_the_password_goes_to_no_other_address(serve, tmp_path):
    bmc = serve()
    with running_bmc(tmp_path / "other", {}) as other:
        elsewhere = f"https://{other.address}/redfish/v1/Systems/1"
        for systems in (elsewhere, {"Members": [{"@odata.id": elsewhere}]}):
            bmc.pages["/redfish/v1/Systems"] = systems
            reading = Bmc(bmc.address, USER, insecure=True).read(["node01"])
            assert "not followed" in reading.warnings[0]
    assert other.requests == []


def test_opaque_names_go_through_the_registry(serve):
    bmc = serve("quanta")
    # Synthetic: the dump comes without its registry.
    entries = [{"AttributeName": "CPU009", "DisplayName": "SMT Control"}]
    bmc.pages["/redfish/v1/Registries/BiosAttributeRegistry0.0.0.0"] = {"Location": [{"Uri": "/r"}]}
    bmc.pages["/r"] = {"RegistryEntries": {"Attributes": entries}}
    setting = read_setting(load_profile("os").knobs["smt"], read(bmc).bioses["node01"])
    assert (setting.attribute, setting.value) == ("CPU009", "on")


def test_each_node_has_its_own_bmc(serve, data, tmp_path):
    dell = serve("dell")
    with running_bmc(tmp_path / "hpe", vendor_pages(data, "hpe")) as hpe:
        ports = [bmc.address.split(":")[1] for bmc in (dell, hpe)]
        with pytest.raises(InputError, match="one BMC for 2 nodes"):
            Bmc(dell.address, USER).check(ports, on_this_machine=False)
        reading = Bmc("{host}", USER, insecure=True).read([dell.address, hpe.address])
    assert [len(reading.bioses[bmc.address].attributes) for bmc in (dell, hpe)] == [195, 277]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"address": None}, "--bmc-host or --discover-bmc"),
        ({"user": None}, "--bmc-user or --allow-account-creation"),
        ({"address": "http://127.0.0.1"}, "not an HTTPS address"),
        ({"address": f"root:{PASSWORD}@127.0.0.1"}, "takes no credentials"),
        ({"user": f"root:{PASSWORD}"}, "a name alone"),
        ({"ca_cert": __file__}, "give a PEM file"),
        ({}, "set BMC_PASSWORD"),
    ],
)
def test_bad_options_are_refused(monkeypatch, options, words):
    monkeypatch.delenv("BMC_PASSWORD", raising=False)
    with pytest.raises(InputError, match=words) as refusal:
        Bmc(**{"address": "127.0.0.1", "user": USER} | options)
    assert PASSWORD not in str(refusal.value)


def test_real_ipmitool_tables(data):
    def text(name):
        return (data / f"hardware/ipmitool/{name}.txt").read_text()

    free = dict.fromkeys(range(1, 16), "")
    assert ipmi.parse_users(text("user_list_openbmc")) == free | {1: "root"}
    named = {2: "admin", 3: "user_a", 12: "user_b"}
    assert ipmi.parse_users(text("user_list_empty_user")) == dict.fromkeys(range(1, 13), "") | named
    assert ipmi.parse_enabled(text("getaccess_enabled_no_access")) is True
    assert ipmi.parse_enabled(text("getaccess_no_enable_status")) is None


def test_discovery_skips_channels_without_an_address(serve):
    try:
        bmc = serve(host=f"127.77.{os.getpid() % 250}.9", port=443)
    except OSError:
        pytest.skip("a discovered BMC listens on port 443, which this user cannot bind")
    found = Bmc(user=USER, discover=True, ca_cert=bmc.ca_cert)
    assert found.read(["node01"]).bioses
    assert bmc.state["calls"] == ["lan print 1", "lan print 8"]
    with pytest.raises(InputError, match="only this machine's BMC"):
        found.check(["node01"], on_this_machine=False)
    bmc.change(lan={})
    with pytest.raises(InputError, match="was not found"):
        Bmc(user=USER, discover=True)


def test_one_slot_is_lent_revoked_and_used_again(serve):
    bmc = serve()
    bmc.change(free_name="(Empty User)")
    others = {slot: user for slot, user in bmc.state["users"].items() if slot != SLOT}
    for _ in range(2):
        reading = borrowing(bmc).read(["node01"])
        assert reading.bioses and not reading.warnings and not reading.left_enabled
        assert_revoked(bmc)
    state = bmc.state
    assert others.items() <= state["users"].items()
    assert len(set(state["passwords"])) == 4
    assert not any(password in " ".join(state["calls"]) for password in state["passwords"])
    assert state["calls"][-1] == f"channel getaccess 8 {SLOT}"


def test_an_account_found_enabled_is_reported(serve):
    bmc = serve()
    users = bmc.state["users"]
    users[SLOT] |= {"name": "leverbook", "enabled": True}
    bmc.change(users=users)
    assert "slot 4 was already enabled" in borrowing(bmc).read(["node01"]).warnings[0]
    assert_revoked(bmc)


def test_a_bmc_that_refuses_no_access_gets_the_lowest_privilege(serve):
    bmc = serve()
    bmc.change(refuse=[f"channel setaccess 8 {SLOT} callin=off ipmi=off link=off privilege=15"])
    assert not borrowing(bmc).read(["node01"]).left_enabled
    assert bmc.state["users"][SLOT]["level"] == "CALLBACK"


@pytest.mark.parametrize(
    "step", ["user set password", "user enable", "channel setaccess 8 4 callin=on"]
)
def test_a_grant_that_fails_half_way_is_revoked(serve, monkeypatch, step):
    bmc = serve()
    bmc.change(refuse=[step])
    monkeypatch.setattr(ipmi, "_new_password", lambda: PASSWORD)
    reading = borrowing(bmc).read(["node01"])
    assert not reading.bioses and step in reading.warnings[0]
    assert PASSWORD not in reading.warnings[0]
    assert_revoked(bmc)


def test_no_one_elses_slot_is_taken(serve):
    bmc = serve()
    bmc.change(users={slot: user for slot, user in bmc.state["users"].items() if int(slot) < 4})
    assert "no free user slot" in borrowing(bmc).read(["node01"]).warnings[0]
    assert bmc.state["calls"][-1] == "user list 8"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_revokes(serve, number):
    bmc, earlier = serve(), signal.getsignal(number)
    bmc.on_login = lambda: os.kill(os.getpid(), number)
    with pytest.raises(KeyboardInterrupt):
        borrowing(bmc).read(["node01"])
    assert_revoked(bmc)
    assert signal.getsignal(number) is earlier


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"ignore": ["user disable"]}, "is still enabled"),
        ({"shows_enable_status": False}, "could not be confirmed disabled"),
    ],
)
def test_only_a_read_back_counts_as_revoked(serve, fault, words):
    bmc = serve()
    bmc.change(**fault)
    message = borrowing(bmc).read(["node01"]).left_enabled
    assert words in message and f"ipmitool user disable {SLOT}" in message


def test_a_guard_revokes_when_the_process_dies_in_the_middle_of_the_grant(serve):
    bmc = serve()
    bmc.change(fatal=["user enable"])
    audit = f"Bmc({bmc.address!r}, create_account=True, insecure=True).read(['node01'])"
    script = f"from leverbook.hardware.audit import Bmc; {audit}"
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    wait_until(lambda: bmc.state["calls"][-1].startswith("channel getaccess"))
    assert f"user enable {SLOT}" in bmc.state["calls"]
    assert_revoked(bmc)


@pytest.mark.parametrize("address", ["127.0.0.1:99999", "a..b", ".", "x" * 64, "xn--"])
def test_an_impossible_address_is_refused_before_any_look_up(address):
    with pytest.raises(InputError, match="not an HTTPS address"):
        base_url(address)


def test_possible_addresses():
    hosts = ["bmc_7.rack.", "127.0.0.1", "::1"]
    assert [base_url(host).host for host in hosts] == hosts


def test_a_failure_to_revoke_outranks_an_interrupt(serve):
    bmc = serve()
    bmc.on_login = lambda: (bmc.change(refuse=[""]), os.kill(os.getpid(), signal.SIGINT))
    reading = borrowing(bmc).read(["node01"])
    assert "could not be confirmed" in reading.left_enabled and not reading.bioses
    assert "may still be enabled" in close_leftover_account()
    bmc.change(refuse=[])
    assert close_leftover_account() is None
    assert_revoked(bmc)


def test_a_person_at_a_terminal_is_asked_and_nothing_is_echoed(monkeypatch):
    monkeypatch.delenv("BMC_PASSWORD", raising=False)
    script = f"from {ask_password.__module__} import ask_password as a; exit(len(a('me')))"
    ours, theirs = os.openpty()
    streams = {"stdin": theirs, "stderr": theirs, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-c", script], **streams) as child:
        os.close(theirs)
        assert os.read(ours, 99) == b"BMC password for me: "
        os.write(ours, f"{PASSWORD}\n".encode())
        assert os.read(ours, 99).strip() == b""
    os.close(ours)
    assert child.returncode == len(PASSWORD)
