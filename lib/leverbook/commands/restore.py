from __future__ import annotations

import os

import click

from leverbook.errors import Exit


@click.command("restore")
@click.option("--sudo", is_flag=True, help="Set through `sudo -n`, even if the sweep did not.")
@click.option("--allow-busy", is_flag=True, help="Set a card even if it may be in use.")
def command(sudo: bool, allow_busy: bool) -> int:
    """Put back a card that a killed sweep left changed.

    Run it on the sweep's node, as the same user.
    """
    from leverbook.hardware.partitions import records_folder, restore_cards

    records = restore_cards(sudo, allow_busy)
    if not records:
        click.echo(f"Nothing to restore: {records_folder()} has no record of a changed card.")
        if user := os.environ.get("SUDO_USER"):
            click.echo(f"For a sweep that {user} ran, run `leverbook restore --sudo` as {user}.")
    for record in records:
        if record.problem:
            click.echo(f"leverbook: {record.advice()}", err=True)
        else:
            click.echo(f"Card {record.address} is back in {record.entry_mode}.")
    return Exit.MACHINE_CHANGED if any(record.problem for record in records) else Exit.DONE
