"""A stand-in for ipmitool, whose BMC is the JSON file named by IPMITOOL_STATE.

Its tables follow real captures. The state's `refuse` lists the starts of commands that fail,
`ignore` those that succeed and do nothing, and `fatal` those that kill their caller and are slow.
Its `calls` gathers every command line.
"""

import json
import os
import sys
import time

LEVELS = {"1": "CALLBACK", "4": "ADMINISTRATOR", "15": "NO ACCESS"}


def new_user(name=""):
    return {"name": name, "password": None, "enabled": False, "level": "NO ACCESS", "ipmi": False}


def user_list(state):
    print("ID  Name\t     Callin  Link Auth\tIPMI Msg   Channel Priv Limit")
    for slot, user in state["users"].items():
        name, messaging = user["name"] or state["free_name"], str(user["ipmi"]).lower()
        print(f"{slot:<4}{name:<17}true    false      {messaging:<11}{user['level']}")


def get_access(state, slot):
    user = state["users"][slot]
    print(f"Maximum User IDs     : {len(state['users'])}\nEnabled User IDs     : 2\n")
    print(f"User ID              : {slot}\nUser Name            : {user['name']}")
    print(f"Privilege Level      : {user['level']}")
    if state["shows_enable_status"]:
        print(f"Enable Status        : {'enabled' if user['enabled'] else 'disabled'}")


def read_password():
    # Like getpass(3), which prefers a terminal to its input.
    try:
        os.close(os.open("/dev/tty", os.O_RDWR))
    except OSError:
        first, second = input(), input()
    else:
        sys.exit("would wait for a password from the terminal")
    if first != second or len(first) > 16:
        sys.exit("Passwords do not match.")
    return first


def act(state, words):
    users = state["users"]
    match words:
        case ["lan", "print", channel] if channel in state["lan"]:
            print("IP Address Source       : Static Address")
            print(f"IP Address              : {state['lan'][channel]}")
        case ["user", "list", _]:
            user_list(state)
        case ["channel", "getaccess", _, slot]:
            get_access(state, slot)
        case ["user", "set", "name", slot, name]:
            users[slot]["name"] = name
        case ["user", "set", "password", slot]:
            users[slot]["password"] = read_password()
            state["passwords"].append(users[slot]["password"])
        case ["user", "priv", slot, level, _]:
            users[slot]["level"] = LEVELS[level]
        case ["user", "enable" | "disable" as verb, slot]:
            users[slot]["enabled"] = verb == "enable"
        case ["channel", "setaccess", _, slot, *options] if users[slot]["enabled"]:
            given = dict(option.split("=") for option in options)
            users[slot] |= {"level": LEVELS[given["privilege"]], "ipmi": given["ipmi"] == "on"}
        case _:
            sys.exit("IPMI command failed: Invalid data field in request")


def main():
    with open(os.environ["IPMITOOL_STATE"]) as file:
        state = json.load(file)
    line = " ".join(sys.argv[1:])
    state["calls"].append(line)
    if line.startswith(tuple(state.get("fatal", []))):
        os.kill(os.getppid(), 9)
        time.sleep(0.5)
    try:
        if line.startswith(tuple(state["refuse"])):
            echoed = sys.stdin.read() if "password" in line else ""
            sys.exit(f"IPMI command failed: Unspecified error {echoed}")
        if not line.startswith(tuple(state["ignore"])):
            act(state, sys.argv[1:])
    finally:
        scratch = f"{os.environ['IPMITOOL_STATE']}.{os.getpid()}"
        with open(scratch, "w") as file:
            json.dump(state, file)
        os.replace(scratch, os.environ["IPMITOOL_STATE"])


if __name__ == "__main__":
    main()
