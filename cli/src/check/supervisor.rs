//! Starts the workers, holds them to the time limit, and turns their exits into verdicts.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::addresses::{beside, reach_responder};
use super::job::{Check, Job, ResponderUris, Verdict, WorkerRole};
use super::process::{TIMED_OUT, WorkerProcess, WorkerState};
use super::report::Report;
use crate::common::child::wait_until;
use crate::common::place::Place;
use crate::common::security::SecurityFlags;

/// The name of the openers' check.
const ENDPOINT: &str = "endpoint";
/// How long a check's other workers run on after one has failed. Shorter may miss a crash that caused the failure, or
/// cut off the message to the other host. Longer delays the report.
const FAILURE_GRACE: Duration = Duration::from_millis(500);

pub struct Supervisor {
    start: Instant,
    timeout: Duration,
    security: SecurityFlags,
}

/// One check, with its workers on this host. A failure is reported at the step of the first worker.
#[derive(Default)]
struct RunningCheck {
    workers: Vec<WorkerProcess>,
    failed_at: Option<Instant>,
    verdict: Option<Verdict>,
}

/// In the order of [`Check::ALL`].
type Checks = [RunningCheck; Check::ALL.len()];

impl Supervisor {
    pub fn new(timeout: Duration, security: SecurityFlags) -> Self {
        Self { start: Instant::now(), timeout, security }
    }

    pub fn check_locally(&self, uri: &str) -> Result<Report> {
        let mut opener = self.spawn(Place::At(uri.into()), WorkerRole::LocalOpener)?;
        if let Err(cause) = opener.wait_for(self.opening_time(), |latest| latest.uri.clone()) {
            return Ok(give_up(opener, cause));
        }
        let (mut checks, uris) = self.start_responders(uri)?;
        self.start_drivers(&mut checks, &uris, |index| Place::At(beside(uri, uris.len() + index)))?;
        Ok(self.finish(opener, checks))
    }

    pub fn serve(mut self, uri: &str) -> Result<Report> {
        let mut opener = self.spawn(Place::At(uri.into()), WorkerRole::ServerOpener)?;
        match opener.wait_for(self.timeout, |latest| latest.uri.clone()) {
            Ok(bound) => writeln!(io::stdout(), "{bound}")?,
            Err(cause) => return Ok(give_up(opener, cause)),
        }
        while let Err(cause) = opener.wait_for(self.timeout, |latest| latest.client_came.then_some(())) {
            if opener.poll() != WorkerState::Running {
                return Ok(give_up(opener, cause));
            }
        }
        self.start = Instant::now();
        let (checks, uris) = self.start_responders(uri)?;
        opener.send_uris(&uris);
        Ok(self.finish(opener, checks))
    }

    pub fn check_against(&self, server: &str, bind: Option<&str>) -> Result<Report> {
        let at = |uri: Option<String>| uri.map_or_else(|| Place::Facing(server.into()), Place::At);
        let mut opener = self.spawn(at(bind.map(Into::into)), WorkerRole::ClientOpener(server.into()))?;
        // First our opener opens its endpoint, and then the server's responders open theirs.
        let uris = match opener.wait_for(2 * self.opening_time(), |latest| latest.responder_uris.clone()) {
            Ok(uris) => uris,
            Err(cause) => return Ok(give_up(opener, cause)),
        };
        let uris = (0..).zip(uris).map(|(index, uri)| Ok(reach_responder(server, index, &uri?))).collect();
        let mut checks = Checks::default();
        self.start_drivers(&mut checks, &uris, |index| at(bind.map(|uri| beside(uri, index))))?;
        Ok(self.finish(opener, checks))
    }

    /// How long an endpoint may take to open, so that one which hangs leaves time for the other checks.
    fn opening_time(&self) -> Duration {
        self.timeout / 3
    }

    fn spawn(&self, place: Place, role: WorkerRole) -> Result<WorkerProcess> {
        WorkerProcess::start(&Job { place, security: self.security.clone(), role })
    }

    fn start_responders(&self, uri: &str) -> Result<(Checks, ResponderUris)> {
        let (mut checks, mut uris, mut indices) = (Checks::default(), ResponderUris::new(), 0..);
        for (running, check) in checks.iter_mut().zip(Check::ALL) {
            for index in indices.by_ref().take(check.responders()) {
                running.workers.push(self.spawn(Place::At(beside(uri, index)), WorkerRole::Responder)?);
            }
        }
        let deadline = Instant::now() + self.opening_time();
        for running in &mut checks {
            for responder in &mut running.workers {
                let uri = responder.wait_for(deadline.duration_since(Instant::now()), |latest| latest.uri.clone());
                running.verdict = running.verdict.take().or(uri.clone().err().map(Err));
                uris.push(uri);
            }
        }
        Ok((checks, uris))
    }

    fn start_drivers(&self, checks: &mut Checks, uris: &ResponderUris, place: impl Fn(usize) -> Place) -> Result<()> {
        let mut uris = uris.iter().cloned();
        for (index, (running, check)) in checks.iter_mut().zip(Check::ALL).enumerate() {
            // All of this check's URIs are taken, even if the first is an error.
            let uris: Vec<_> = uris.by_ref().take(check.responders()).collect();
            match uris.into_iter().collect() {
                Ok(uris) => running.workers.insert(0, self.spawn(place(index), WorkerRole::Driver(check, uris))?),
                Err(cause) => running.verdict = Some(Err(cause)),
            }
        }
        Ok(())
    }

    fn finish(&self, opener: WorkerProcess, checks: Checks) -> Report {
        let mut all = vec![(ENDPOINT, RunningCheck { workers: vec![opener], ..Default::default() })];
        all.extend(Check::ALL.map(Check::name).into_iter().zip(checks));
        wait_until(self.start + self.timeout, || all.iter_mut().fold(true, |done, (_, check)| check.poll() && done));
        let verdicts = all.iter_mut().map(|(name, check)| (*name, check.judge())).collect();
        let mut updates = all.iter().flat_map(|(_, check)| &check.workers).map(|worker| &worker.latest);
        let device = updates.clone().find_map(|latest| latest.device.clone()).unwrap_or_default();
        Report { device, methods: updates.find_map(|latest| latest.methods.clone()), verdicts }
    }
}

/// The report for an opener that has failed before any other check could start.
fn give_up(opener: WorkerProcess, cause: String) -> Report {
    let mut verdicts = vec![(ENDPOINT, Err(cause))];
    verdicts.extend(Check::ALL.map(|check| (check.name(), Err(format!("not run, since the {ENDPOINT} check failed")))));
    Report { device: opener.latest.device.clone().unwrap_or_default(), methods: None, verdicts }
}

impl RunningCheck {
    /// Returns whether the check has its verdict.
    fn poll(&mut self) -> bool {
        for worker in &mut self.workers {
            if matches!(worker.poll(), WorkerState::Failed(_) | WorkerState::Crashed(_)) {
                self.failed_at.get_or_insert_with(Instant::now);
            }
        }
        let grace_is_over = self.failed_at.is_some_and(|at| at.elapsed() >= FAILURE_GRACE);
        if grace_is_over || self.workers.iter().all(WorkerProcess::has_ended) {
            self.verdict = Some(self.judge());
        }
        self.verdict.is_some()
    }

    /// The verdict as things stand. A crash is reported rather than the failures that it causes, and a failure rather
    /// than a timeout.
    fn judge(&mut self) -> Verdict {
        let ranked = self.workers.iter_mut().map(|worker| match worker.poll() {
            WorkerState::Crashed(cause) => (0, Err(cause)),
            WorkerState::Failed(cause) => (1, Err(cause)),
            WorkerState::Running => (2, Err(TIMED_OUT.into())),
            WorkerState::Passed(seen) => (3, Ok(seen)),
        });
        let worst = ranked.min_by_key(|(rank, _)| *rank).map(|(_, verdict)| verdict);
        let worst = worst.map(|verdict| verdict.map_err(|cause| self.workers[0].at_step(&cause)));
        self.verdict.clone().or(worst).expect("a check has a verdict or a worker")
    }
}
