from __future__ import annotations

import os
from typing import Any

import click

from leverbook.commands.common import StageOptions, stage_options
from leverbook.errors import Exit, InputError


@click.command("fingerprint")
@click.option("--site", metavar="YAML", help="Look at a cluster's nodes, not this machine.")
@click.option("--nodes", metavar="N|LIST", help="How many nodes, or which: node[01-04].")
@click.option("--health", is_flag=True, help="Probe mounts, start-up, memory and GPUs.")
@click.option("--audit", is_flag=True, help="Judge the tuning against a profile.")
@click.option("--profile", metavar="NAME|YAML", help="instinct [default], mi300a, os, or a file.")
@click.option("--bmc-host", metavar="ADDRESS", help="Read the BIOS here; {host} is each node.")
@click.option("--discover-bmc", is_flag=True, help="Ask ipmitool for this machine's BMC.")
@click.option("--bmc-user", metavar="NAME", help="Its password is in BMC_PASSWORD, or asked for.")
@click.option("--allow-account-creation", is_flag=True, help="Use a temporary BMC account.")
@click.option("--ca-cert", metavar="PEM", help="The authority of the BMC's certificate.")
@click.option("--insecure", is_flag=True, help="Accept any certificate from the BMC.")
@click.option("--write-prolog", metavar="FILE", help="Only write the probe as a SLURM prolog.")
@stage_options
def command(options: StageOptions, write_prolog: str | None, **flags: Any) -> int:
    """Record each node, check its health and audit its tuning."""
    parameters = options.parameters("fingerprint", **flags)
    if write_prolog:
        return _write_prolog(write_prolog, parameters.get("site"))
    if parameters.get("bmc_host") or parameters.get("bmc_user"):
        _prepare_login(parameters)
    try:
        return options.run("fingerprint", parameters)
    except InputError:
        raise
    except BaseException:
        # A killed kernel revokes nothing, and an open account outranks any other ending.
        if parameters.get("allow_account_creation"):
            from leverbook.hardware.audit import close_leftover_account

            if by_hand := close_leftover_account():
                click.echo(f"leverbook: {by_hand}", err=True)
                return Exit.MACHINE_CHANGED
        raise


def _prepare_login(parameters: dict[str, Any]) -> None:
    """Do what cannot wait for the notebook, which saves its parameters and has no terminal."""
    from leverbook.hardware.audit import PASSWORD_VARIABLE, ask_password, base_url

    if address := parameters.get("bmc_host"):
        base_url(address.replace("{host}", "host"))
    if user := parameters.get("bmc_user"):
        os.environ[PASSWORD_VARIABLE] = ask_password(user)


def _write_prolog(path: str, site: str | None) -> int:
    from leverbook.hardware.health import write_prolog
    from leverbook.jobs import load_site, site_limits

    write_prolog(path, site_limits(load_site(site)))
    click.echo(f"Wrote {path}. It exits 0 on a healthy node and 1 on a faulty one.")
    return Exit.DONE
