"""Check what a campaign is started with, and open it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from leverbook.errors import InputError
from leverbook.loop.campaign import Campaign, being_reported
from leverbook.loop.folders import campaign_folder, earlier_campaigns, find_campaign, start_anew
from leverbook.loop.history import Budget, History, Setup
from leverbook.loop.ledger import LEDGER, Ledger
from leverbook.loop.measurement import Executor
from leverbook.loop.pairs import Runner
from leverbook.loop.records import write_foms
from leverbook.loop.simulation import SAMPLE, MemoryLedger, sample_executor, simulate_campaign
from leverbook.loop.sources import edited
from leverbook.loop.trial import Rule

Tell = Callable[[str], None]


def open_campaign(
    workload: str | None,
    site: str | None = None,
    out: str | None = None,
    *,
    rule: Rule,
    budget: Budget,
    catalogs: Iterable[str] = (),
    exclude: Iterable[str] = (),
    allow_changes: bool = False,
    fresh: bool = False,
    tell: Tell = lambda _: None,
) -> Campaign:
    """Start a campaign or go on with one, and hold its lock until `close`."""
    # Here, because it brings in the jobs package, for which `decide` has no use.
    from leverbook.loop.executor import cancel_job, read_setup

    setup = read_setup(workload, site, catalogs, exclude) if workload else SAMPLE
    setup = replace(setup, rule=rule, budget=budget, allow_changes=allow_changes)
    folder = campaign_folder(workload, site, out, fresh and not out)
    if fresh:
        for old in earlier_campaigns(folder):
            cancel_job(setup, old, tell)
        start_anew(folder, partial(cancel_job, setup, folder, tell))
    runner = _runner(folder, tell, setup)
    history = runner.history
    try:
        if history.first_run:
            history.setup.check_same(setup, folder)
            if change := edited(history.sources):
                raise InputError(change)
        runner.executor.preflight()
    except BaseException:
        runner.ledger.close()
        raise
    if setup != history.setup or history.stop or history.unfinished:
        verb = "Resuming" if runner.ledger.events else "Starting"
        runner.record("start", f"{verb} the campaign in {folder}", setup=setup)
    campaign = Campaign(folder, runner)
    if not history.first_run:
        tell(campaign.forecast())
    return campaign


def reopen_campaign(
    workload: str | None, site: str | None, out: str | None, *, tell: Tell = lambda _: None
) -> Campaign:
    """Open a campaign as it was last started. Given none, simulate the sample."""
    if history := being_reported.get():
        runner = Runner(MemoryLedger(), sample_executor, lambda *_: None, history)
        runner.is_halted = True
        return Campaign(Path(out or ""), runner)
    if workload:
        folder = Path(out).expanduser().absolute() if out else find_campaign(workload, site)
    else:
        folder = campaign_folder(None, None, out, fresh=False)
    if not (folder / LEDGER).exists():
        if workload:
            raise InputError(
                f"{folder}: holds no campaign; run `leverbook optimize` or iter.ipynb."
            )
        listen = partial(_listen, folder, tell)
        simulate_campaign(
            SAMPLE, sample_executor(History()), Ledger(folder), folder, listen
        ).close()
    return Campaign(folder, _runner(folder, tell))


def _runner(folder: Path, tell: Tell, setup: Setup | None = None) -> Runner:
    def make_executor(history: History) -> Executor:
        from leverbook.loop.executor import JobExecutor

        current = setup or history.setup
        return (
            JobExecutor(current, history, folder, tell)
            if current.workload
            else sample_executor(history)
        )

    ledger = Ledger(folder)
    try:
        history = History(ledger.events, folder / LEDGER)
    except InputError:
        ledger.close()
        raise
    return Runner(ledger, make_executor, partial(_listen, folder, tell), history)


def _listen(folder: Path, tell: Tell, history: History, kind: str, message: str) -> None:
    if kind in ("start", "run"):
        write_foms(folder, history)
    if kind not in ("skip", "close", "advice", "unfit", "stop", "sources"):
        tell("".join(c if c.isprintable() else " " for c in message))
