"""Fetch a job's raw samples from Prometheus or VictoriaMetrics.

Range queries resample: they fill gaps, miss peaks and carry one job into the next. So they only
find when a job ran, and the samples come from instant queries with a range selector.
"""

from __future__ import annotations

import math
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import httpx
import msgspec
import tenacity

from leverbook.errors import InputError
from leverbook.telemetry.series import Window, listing, natural_order, short_host
from leverbook.telemetry.sources.address import TOKEN_VARIABLE
from leverbook.telemetry.sources.names import EXPORTED, HOST_LABELS, JOB_SERIES, host_of

DAY_S = 86_400
TIMEOUT_S = 60.0
ATTEMPTS = 3
FIRST_RETRY_S = 0.5
SECONDS_PER_QUERY = 3600
SHORTEST_QUERY_S = 30
HOSTS_PER_QUERY = 16
# Prometheus answers with 11,000 points at most.
POINTS_PER_SEARCH = 10_000
KNOWN_NAMES = "|".join(dict.fromkeys(name.pattern for name in EXPORTED))
_TOO_MUCH = re.compile(r"too many|exceed|more than|limit|timed? ?out|deadline", re.IGNORECASE)


class _Busy(Exception):
    """A failure that may pass."""


class _TooMuch(Exception):
    """A query that may succeed over a shorter range."""


def selector(**patterns: str) -> str:
    """Write a selector from a regular expression for each label."""
    quoted = (f"{label}=~{msgspec.json.encode(text).decode()}" for label, text in patterns.items())
    return "{" + ",".join(quoted) + "}"


def literal(text: str) -> str:
    """Escape text for the servers' regular expressions."""
    return re.sub(r"([\\.+*?()|\[\]{}^$])", r"\\\1", text)


def all_time() -> Window:
    # The days ahead allow for a node whose clock is wrong.
    now_s = time.time()
    return Window(now_s - (POINTS_PER_SEARCH - 10) * DAY_S, now_s + 2 * DAY_S)


class Server:
    """A connection to one server's query API."""

    def __init__(self, url: str, token: str = "") -> None:
        self.url = re.sub(r"(/(api/v1(/\w*)?|graph|vmui))?/*(#.*)?$", "", url.strip(), count=1)
        self._token = token.strip()
        self.warnings: list[str] = []
        if not (self._token.isascii() and self._token.isprintable()):
            raise InputError(f"{TOKEN_VARIABLE}: has characters that no token has; set it again.")
        # A value such as "Basic dXNlcg==" names its own scheme.
        credentials = self._token if " " in self._token else f"Bearer {self._token}"
        try:
            self.client = httpx.Client(
                base_url=self.url,
                headers={"Authorization": credentials} if self._token else {},
                timeout=httpx.Timeout(TIMEOUT_S, connect=min(10, TIMEOUT_S)),
                # A cluster's proxy settings seldom exempt the machine itself.
                trust_env=httpx.URL(self.url).host not in ("127.0.0.1", "localhost", "::1"),
            )
        except httpx.InvalidURL as error:
            raise InputError(f"{url}: is not an address ({error}); correct it.") from None

    def export(self, job: str | None, window: Window | None) -> Iterator[bytes]:
        """Yield, as JSON lines, a job's nodes' samples; without a job, those in `window`."""
        try:
            jobs = [] if job or window else self.jobs()
            if len(jobs) > 1:
                raise InputError(
                    f"{self.url}: has the jobs {listing(jobs)}; choose one with --job."
                )
            job = job or next(iter(jobs), None)
            selectors, span = self._job_selectors(job) if job else self._any_selectors(window)
            for match in selectors:
                for start_s in range(int(span.start_s), math.ceil(span.end_s), SECONDS_PER_QUERY):
                    end_s = min(start_s + SECONDS_PER_QUERY, math.ceil(span.end_s))
                    yield from self._samples(match, start_s, end_s)
        except _TooMuch as error:
            raise InputError(
                f"{self.url}: could not answer ({error}); raise its limits, or export the job."
            ) from None
        except InputError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise InputError(
                f"{self.url}: did not answer as Prometheus does ({error!r:.100}); give the "
                "address that comes before /api/v1."
            ) from None

    def jobs(self) -> list[str]:
        start, end = all_time()
        jobs: set[str] = set()
        for label, name in JOB_SERIES:
            match = {"match[]": selector(__name__=name)}
            jobs.update(self._get(f"label/{label}/values", start=start, end=end, **match) or [])
        return sorted(filter(None, jobs), key=natural_order, reverse=True)

    def locate(self, job: str) -> tuple[str, Window] | None:
        """Return the selector that marks a job, and a window a little wider than the job."""
        for label, name in JOB_SERIES:
            match = selector(**{"__name__": name, label: literal(job)})
            if span := self._extent(match):
                return match, span
        return None

    def _job_selectors(self, job: str) -> tuple[list[str], Window]:
        if not (located := self.locate(job)):
            known = f"its jobs are {listing(jobs)}" if (jobs := self.jobs()) else "it names no jobs"
            raise InputError(f"{self.url}: has no job '{job}'; {known}. Check --job.")
        match, span = located
        hosts = defaultdict(set)
        for labels in self._get("series", start=span.start_s, end=span.end_s, **{"match[]": match}):
            label = next((label for label in HOST_LABELS if labels.get(label)), "instance")
            hosts[label].add(literal(short_host(host_of(labels))))
        selectors = []
        for label, names in hosts.items():
            ordered = sorted(names)
            for first in range(0, len(ordered), HOSTS_PER_QUERY):
                batch = "|".join(ordered[first : first + HOSTS_PER_QUERY])
                selectors.append(selector(__name__=KNOWN_NAMES, **{label: f"({batch})([.:].*)?"}))
        return selectors, span

    def _any_selectors(self, window: Window | None) -> tuple[list[str], Window]:
        match = selector(__name__=KNOWN_NAMES)
        if window:
            return [match], Window(window.start_s - 60, window.end_s + 60)
        # One name at a time, since a function over several names can give twin series.
        signs = (
            n.pattern for n in EXPORTED if n.metric in ("utilization_pct", "power_w", "cpu_cores")
        )
        span = next(filter(None, (self._extent(selector(__name__=name)) for name in signs)), None)
        if span is None:
            raise InputError(f"{self.url}: has no metric that Leverbook knows; check the address.")
        if span.seconds > DAY_S:
            raise InputError(
                f"{self.url}: has samples from {span} and names no jobs; say when yours ran, as in "
                "--set window=2026-03-01T10:00Z,2026-03-01T11:00Z."
            )
        return [match], span

    def _extent(self, match: str) -> Window | None:
        """Close in on the first and last samples. Recent ones are sought first: that is cheap."""
        whole = all_time()
        recent = Window(whole.end_s - 30 * DAY_S, whole.end_s)
        span = self._occupied(match, recent, DAY_S)
        if span is None or span.start_s <= recent.start_s:
            span = self._occupied(match, whole, DAY_S)
        if span is None:
            return None
        return self._occupied(match, span, max(60, math.ceil(span.seconds / POINTS_PER_SEARCH)))

    def _occupied(self, match: str, span: Window, step_s: int) -> Window | None:
        query = f"count(count_over_time({match}[{step_s}s]))"
        start, end = int(span.start_s), int(span.end_s) + step_s
        data = self._get("query_range", query=query, start=start, end=end, step=step_s, nocache=1)
        times_s = [float(point[0]) for series in data["result"] for point in series["values"]]
        return Window(min(times_s) - step_s - 1, max(times_s) + 1) if times_s else None

    def _samples(self, match: str, start_s: int, end_s: int) -> Iterator[bytes]:
        try:
            data = self._get("query", query=f"{match}[{end_s - start_s}s]", time=end_s, nocache=1)
        except _TooMuch:
            if end_s - start_s < 2 * SHORTEST_QUERY_S:
                raise
            middle_s = (start_s + end_s) // 2
            yield from self._samples(match, start_s, middle_s)
            yield from self._samples(match, middle_s, end_s)
            return
        for series in data["result"]:
            # A native histogram has `histograms` in their place.
            pairs = series.get("values", ())
            line = {
                "metric": series["metric"],
                "values": [float(value) for _, value in pairs],
                "timestamps": [round(time_s * 1000) for time_s, _ in pairs],
            }
            yield msgspec.json.encode(line) + b"\n"

    def _get(self, path: str, /, **parameters: Any) -> Any:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_Busy),
            stop=tenacity.stop_after_attempt(ATTEMPTS),
            wait=tenacity.wait_exponential(FIRST_RETRY_S),
            reraise=True,
        )
        try:
            return retrying(self._ask, path, parameters)
        except _Busy as error:
            raise InputError(
                f"{self.url}: gave no answer in {ATTEMPTS} attempts ({error}); check the address "
                "and that the server is up."
            ) from None

    def _ask(self, path: str, parameters: dict[str, Any]) -> Any:
        try:
            response = self.client.get(f"/api/v1/{path}", params=parameters)
            # The API takes the same parameters as a form, for proxies that limit an address.
            if response.status_code in (414, 431):
                response = self.client.post(f"/api/v1/{path}", data=parameters)
        except httpx.HTTPError as error:
            if isinstance(error, httpx.ReadTimeout) and path == "query":
                raise _TooMuch(f"no answer in {TIMEOUT_S:g} s") from None
            raise _Busy(self._without_token(str(error) or type(error).__name__)) from None
        try:
            body = msgspec.json.decode(response.content, type=dict)
        except msgspec.DecodeError:
            body = {}
        if response.is_success and body.get("status") == "success" and "data" in body:
            self._note_partial_answer(body)
            return body["data"]
        if response.has_redirect_location:
            moved = response.headers["location"].partition("?")[0].partition("/api/v1")[0]
            raise InputError(
                f"{self.url}: redirects to {moved:.200}; give that address, or if it is a login "
                f"page, put a token in {TOKEN_VARIABLE}."
            )
        status = response.status_code
        said = f"HTTP {status}: {self._without_token(str(body.get('error') or response.text))}"
        if status in (401, 403):
            raise InputError(f"{self.url}: refused access; put a valid token in {TOKEN_VARIABLE}.")
        if status in (400, 422, 503) and "error" in body and _TOO_MUCH.search(str(body["error"])):
            raise _TooMuch(said)
        if status == 429 or status >= 500:
            raise _Busy(said)
        raise InputError(
            f"{self.url}: did not answer as Prometheus does ({said}); give the address that "
            "comes before /api/v1."
        )

    def _note_partial_answer(self, body: dict[str, Any]) -> None:
        """A server with part of its storage down still says `success`, and adds one of these."""
        said = body.get("warnings") or (body.get("isPartial") and ["the answer is partial"])
        if said and not self.warnings:
            self.warnings.append(
                f"{self.url}: may have left samples out ({self._without_token(str(said[0]))}); "
                "if totals look low, try again later."
            )

    def _without_token(self, text: str) -> str:
        if self._token:
            text = text.replace(self._token.split()[-1], "***")
        # VictoriaMetrics repeats the query first and gives the cause last.
        return " ".join(text.split())[-300:]
