"""A discrete-event simulation of a scheduler. It hands a policy each job once that may start, and ends it in time."""

import math
from collections import defaultdict
from collections.abc import Sequence
from heapq import heapify, heappop, heappush

from icdsl.base.budget import Budget
from icdsl.questions.queue.calendar import Booking, Calendar
from icdsl.questions.queue.demands import Demands
from icdsl.questions.queue.plan import Placement, Plan, Preemption, Run
from icdsl.questions.queue.policies.fifo import Fifo
from icdsl.questions.queue.refusals import refusals
from icdsl.questions.queue.scheduler import Runner, Scheduler

#: The kinds of event, in their order at one moment. A job expires only once the policy has had its last chance.
_VACATE, _END, _READY, _WAKE, _EXPIRE = range(5)
#: Passes between two looks at the clock.
_PASSES = 1024


def occupied(demands: Demands, gone: Sequence[str] = ()) -> tuple[Calendar, dict[Runner, Booking]]:
    """A calendar that holds what runs when the question begins."""
    calendar, occupants = Calendar(demands), demands.problem.occupants
    bookings: dict[Runner, Booking] = {name: Booking(0.0, x.end, demands.holds(x)) for name, x in occupants.items()}
    for name in bookings.keys() - gone:
        calendar.hold(bookings[name])
    return calendar, bookings


def run_of(demands: Demands, name: str, booking: Booking) -> Run:
    problem = demands.problem
    sites, hosts, end = problem.places.host_sites, problem.hosts, booking.start + problem.durations[name]
    copies = (Placement(x.tasks.name, sites[node].name, hosts[node].name, own) for x, node, own in booking.copies)
    return Run(job=name, start=booking.start, end=end if end < math.inf else None, placements=tuple(copies))


class Replay:
    def __init__(self, demands: Demands, policy: Fifo) -> None:
        self.demands, self.problem, self.policy = demands, demands.problem, policy
        arrivals = sorted(self.problem.requests, key=lambda each: each.submit)
        ranks = {each.name: policy.rank(each) for each in arrivals}
        self.requests = sorted(self.problem.requests, key=lambda each: (-each.priority, ranks[each.name]))
        self.occupants = list(self.problem.occupants.values())
        self.calendar, running = occupied(demands)
        self.scheduler = Scheduler(self.calendar)
        self.scheduler.running |= running
        self.scheduler.preemptible |= {each.name: each.priority for each in self.occupants if each.preemptible}
        self.events = [(time, _WAKE, 0) for time in self.calendar.reopenings]
        self.events += [(each.end, _VACATE, at) for at, each in enumerate(self.occupants)]
        self.events += [(each.earliest, _READY, job) for job, each in enumerate(self.requests) if not each.after]
        heapify(self.events)
        #: The jobs that wait for a job's start or end, each with its delay; and how many of those each still needs.
        self.dependents: dict[tuple[str, str], list[tuple[int, float]]] = defaultdict(list)
        self.unmet, self.ready = dict[int, int](), dict[int, float]()
        for job, request in enumerate(self.requests):
            for name, event, delay in request.after:
                self.dependents[name, event].append((job, delay))
                self.unmet[job] = 1 if request.after_any else len(request.after)
        self.runs: list[Run] = []
        #: The index in `runs` of each job that runs now.
        self.current: dict[int, int] = {}
        self.preempted: list[Preemption] = []
        self.expired: set[str] = set()

    def run(self, budget: Budget) -> Plan | None:
        """None if the clock or the caller stops it."""
        events, scheduler, passes = self.events, self.scheduler, 0
        for each in self.occupants:
            self._met(each.name, "start")
        while events and (now := events[0][0]) < math.inf:
            if not (passes := passes + 1) % _PASSES and budget.interrupted:
                return None
            self.calendar.now, last = now, max(_WAKE, events[0][1])
            while events and events[0][0] == now and events[0][1] <= last:
                self._handle(*heappop(events)[1:])
            scheduler.start_due()
            self.policy.schedule(scheduler)
            self._record()
        return Plan(tuple(self.runs), refusals(self.demands, self.runs, self.expired), tuple(self.preempted))

    def _handle(self, kind: int, job: int) -> None:
        scheduler, now = self.scheduler, self.calendar.now
        if kind == _END and job in self.current and self.runs[self.current[job]].end == now:
            del self.current[job]
            scheduler.end(job)
            self._met(self.requests[job].name, "end")
        elif kind == _READY and now <= (request := self.requests[job]).latest:
            self.policy.submit(scheduler, job, request)
            if request.latest < math.inf:
                heappush(self.events, (request.latest, _EXPIRE, job))
        elif kind == _READY or (kind == _EXPIRE and job in scheduler.requests):
            self.expired.add(self.requests[job].name)
            if kind == _EXPIRE:
                scheduler.withdraw(job)
        elif kind == _VACATE and (name := self.occupants[job].name) in scheduler.running:
            scheduler.end(name)
            self._met(name, "end")

    def _record(self) -> None:
        scheduler, now = self.scheduler, self.calendar.now
        for job in scheduler.started:
            if job in scheduler.running:
                run = run_of(self.demands, self.requests[job].name, scheduler.running[job])
                self.current[job] = len(self.runs)
                self.runs.append(run)
                heappush(self.events, (math.inf if run.end is None else run.end, _END, job))
                self._met(run.job, "start")
        for victim in scheduler.preempted:
            if isinstance(victim, str):
                self.preempted.append(Preemption(victim, now))
                continue
            if (at := self.current.pop(victim, None)) is not None:
                run = self.runs[at]
                self.runs[at] = Run(job=run.job, start=run.start, end=now, placements=run.placements, preempted=True)
            heappush(self.events, (now, _READY, victim))
        for time in scheduler.alarms:
            heappush(self.events, (time, _WAKE, 0))
        # The job for whose end a reservation waits may since have given up its own, so that nothing happens then.
        due = min((each.start for each in scheduler.reserved.values()), default=math.inf)
        if due < (self.events[0][0] if self.events else math.inf):
            heappush(self.events, (due, _WAKE, 0))
        scheduler.started, scheduler.preempted, scheduler.alarms, scheduler.has_news = [], [], [], False

    def _met(self, name: str, event: str) -> None:
        for job, delay in self.dependents.pop((name, event), ()):
            self.unmet[job] -= 1
            self.ready[job] = max(self.ready.get(job, self.requests[job].earliest), self.calendar.now + delay)
            if not self.unmet[job]:
                heappush(self.events, (self.ready[job], _READY, job))
