//! Starts the workers, holds them to the time limit, and turns their ends into verdicts.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::job::{Check, Job, ResponderUris, WorkerRole};
use super::place::{self, Place};
use super::process::{TIMED_OUT, WorkerProcess, WorkerState, wait_until};
use super::report::{CheckResult, Report};

/// The name of the openers' check.
const ENDPOINT: &str = "endpoint";
/// How long a check's workers get once one has failed, to tell the other host, or to turn out to have crashed.
const GRACE_AFTER_FAILURE: Duration = Duration::from_millis(500);

pub struct Supervisor {
    start: Instant,
    timeout: Duration,
    key_file: Option<PathBuf>,
}

/// One check, with its workers on this host. The first of them speaks for it.
struct RunningCheck {
    name: &'static str,
    workers: Vec<WorkerProcess>,
    failed_at: Option<Instant>,
    verdict: Option<Result<String, String>>,
}

impl Supervisor {
    pub fn new(timeout: Duration, key_file: Option<PathBuf>) -> Self {
        Self { start: Instant::now(), timeout, key_file }
    }

    pub fn check_locally(&self, uri: &str) -> Result<Report> {
        let mut opener = self.spawn(Place::At(uri.into()), WorkerRole::LocalOpener)?;
        if let Err(cause) = opener.await_update(self.opening_time(), |latest| latest.uri.clone()) {
            return Ok(self.give_up(opener, cause));
        }
        let (mut checks, responder_uris) = self.start_responders(uri)?;
        self.start_drivers(&mut checks, &responder_uris, |index| {
            Place::At(place::beside(uri, responder_uris.len() + index))
        })?;
        Ok(self.finish(opener, checks))
    }

    pub fn serve(mut self, uri: &str) -> Result<Report> {
        let mut opener = self.spawn(Place::At(uri.into()), WorkerRole::ServerOpener)?;
        match opener.await_update(self.timeout, |latest| latest.uri.clone()) {
            Ok(bound) => writeln!(io::stdout(), "{bound}")?,
            Err(cause) => return Ok(self.give_up(opener, cause)),
        }
        while let Err(cause) = opener.await_update(self.timeout, |latest| latest.client_came.then_some(())) {
            if opener.poll() != WorkerState::Running {
                return Ok(self.give_up(opener, cause));
            }
        }
        self.start = Instant::now();
        let (checks, responder_uris) = self.start_responders(uri)?;
        opener.tell(&responder_uris);
        Ok(self.finish(opener, checks))
    }

    pub fn check_against(&self, server: &str, bind: Option<&str>) -> Result<Report> {
        let at = |uri: Option<String>| uri.map_or_else(|| Place::Facing(server.into()), Place::At);
        let mut opener = self.spawn(at(bind.map(Into::into)), WorkerRole::ClientOpener(server.into()))?;
        // That covers its own opening, and then the responders'.
        let responder_uris = match opener.await_update(2 * self.opening_time(), |latest| latest.responder_uris.clone())
        {
            Ok(responder_uris) => responder_uris,
            Err(cause) => return Ok(self.give_up(opener, cause)),
        };
        let route = |(index, uri): (_, Result<String, _>)| uri.map(|uri| place::by_way_of(server, index, &uri));
        let responder_uris = responder_uris.into_iter().enumerate().map(route).collect();
        let mut checks = Vec::from(Check::ALL.map(|check| RunningCheck::new(check.name(), Vec::new())));
        self.start_drivers(&mut checks, &responder_uris, |index| at(bind.map(|uri| place::beside(uri, index))))?;
        Ok(self.finish(opener, checks))
    }

    /// How long an endpoint may take to open, so that one which hangs leaves time for the other checks.
    fn opening_time(&self) -> Duration {
        self.timeout / 3
    }

    fn spawn(&self, place: Place, role: WorkerRole) -> Result<WorkerProcess> {
        WorkerProcess::start(&Job { place, key_file: self.key_file.clone().map(Into::into), role })
    }

    fn start_responders(&self, uri: &str) -> Result<(Vec<RunningCheck>, ResponderUris)> {
        let (mut checks, mut responder_uris, mut indices) = (Vec::new(), ResponderUris::new(), 0..);
        for check in Check::ALL {
            let places = indices.by_ref().take(check.responders()).map(|index| Place::At(place::beside(uri, index)));
            let responders = places.map(|place| self.spawn(place, WorkerRole::Responder));
            checks.push(RunningCheck::new(check.name(), responders.collect::<Result<_>>()?));
        }
        let deadline = Instant::now() + self.opening_time();
        for running in &mut checks {
            for responder in &mut running.workers {
                let uri = responder.await_update(deadline.duration_since(Instant::now()), |latest| latest.uri.clone());
                running.verdict = running.verdict.take().or(uri.clone().err().map(Err));
                responder_uris.push(uri);
            }
        }
        Ok((checks, responder_uris))
    }

    fn start_drivers(
        &self,
        checks: &mut [RunningCheck],
        responder_uris: &ResponderUris,
        place: impl Fn(usize) -> Place,
    ) -> Result<()> {
        let mut uris = responder_uris.iter().cloned();
        for (index, (running, check)) in checks.iter_mut().zip(Check::ALL).enumerate() {
            let uris: Vec<_> = uris.by_ref().take(check.responders()).collect();
            match uris.into_iter().collect() {
                Ok(uris) => running.workers.insert(0, self.spawn(place(index), WorkerRole::Driver(check, uris))?),
                Err(cause) => running.verdict = Some(Err(cause)),
            }
        }
        Ok(())
    }

    /// The report for an opener that has failed before any other check could start.
    fn give_up(&self, opener: WorkerProcess, cause: String) -> Report {
        let mut rows = vec![CheckResult { check: ENDPOINT, verdict: Err(cause) }];
        let verdict = Err(format!("not run, since the {ENDPOINT} check failed"));
        rows.extend(Check::ALL.map(|check| CheckResult { check: check.name(), verdict: verdict.clone() }));
        Report { device: opener.latest.device.clone().unwrap_or_default(), methods: None, rows }
    }

    fn finish(&self, opener: WorkerProcess, mut checks: Vec<RunningCheck>) -> Report {
        checks.insert(0, RunningCheck::new(ENDPOINT, vec![opener]));
        wait_until(self.start + self.timeout, || {
            checks.iter_mut().map(RunningCheck::poll).filter(|over| !over).count() == 0
        });
        let rows =
            checks.iter_mut().map(|running| CheckResult { check: running.name, verdict: running.judge() }).collect();
        let mut latest = checks.iter().flat_map(|running| &running.workers).map(|worker| &worker.latest);
        Report {
            device: latest.clone().find_map(|latest| latest.device.clone()).unwrap_or_default(),
            methods: latest.find_map(|latest| latest.methods.clone()),
            rows,
        }
    }
}

impl RunningCheck {
    fn new(name: &'static str, workers: Vec<WorkerProcess>) -> Self {
        Self { name, workers, failed_at: None, verdict: None }
    }

    /// Returns whether it has its verdict.
    fn poll(&mut self) -> bool {
        let states: Vec<_> = self.workers.iter_mut().map(WorkerProcess::poll).collect();
        if states.iter().any(|state| matches!(state, WorkerState::Failed(_) | WorkerState::Crashed(_))) {
            self.failed_at.get_or_insert_with(Instant::now);
        }
        if self.workers.iter().all(WorkerProcess::has_ended)
            || self.failed_at.is_some_and(|at| at.elapsed() >= GRACE_AFTER_FAILURE)
        {
            self.verdict = Some(self.judge());
        }
        self.verdict.is_some()
    }

    /// The verdict as things stand. A crash comes before the failures that it causes, and they before lateness.
    fn judge(&mut self) -> Result<String, String> {
        let ranked = self.workers.iter_mut().map(|worker| match worker.poll() {
            WorkerState::Crashed(cause) => (0, Err(cause)),
            WorkerState::Failed(cause) => (1, Err(cause)),
            WorkerState::Running => (2, Err(TIMED_OUT.into())),
            WorkerState::Passed(seen) => (3, Ok(seen)),
        });
        let worst = ranked.min_by_key(|(rank, _)| *rank).map(|(_, verdict)| verdict);
        let worst = worst.map(|verdict| verdict.map_err(|cause| self.workers[0].at_step(&cause)));
        self.verdict.clone().or(worst).expect("a trial has a verdict or a worker")
    }
}
