//! Starts the workers, holds them to the time limit, and turns their ends into verdicts.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::job::{Check, Job, Role, Roster};
use super::place::{self, Place};
use super::process::{Process, State, TIMED_OUT, wait_until};
use super::report::{Report, Row};

/// The name of the openers' check.
const ENDPOINT: &str = "endpoint";
/// How long a check's workers get once one has failed, to tell the other host, or to turn out to have crashed.
const AFTERMATH: Duration = Duration::from_millis(500);

pub struct Supervisor {
    start: Instant,
    timeout: Duration,
    key_file: Option<PathBuf>,
}

/// One check, with its workers on this host. The first of them speaks for it.
struct Trial {
    name: &'static str,
    workers: Vec<Process>,
    failed_at: Option<Instant>,
    verdict: Option<Result<String, String>>,
}

impl Supervisor {
    pub fn new(timeout: Duration, key_file: Option<PathBuf>) -> Self {
        Self { start: Instant::now(), timeout, key_file }
    }

    pub fn check_locally(&self, uri: &str) -> Result<Report> {
        let mut opener = self.spawn(Place::At(uri.into()), Role::LocalOpener)?;
        if let Err(cause) = opener.await_note(self.opening_time(), |said| said.uri.clone()) {
            return Ok(self.give_up(opener, cause));
        }
        let (mut trials, roster) = self.start_responders(uri)?;
        self.start_drivers(&mut trials, &roster, |index| Place::At(place::beside(uri, roster.len() + index)))?;
        Ok(self.finish(opener, trials))
    }

    pub fn serve(mut self, uri: &str) -> Result<Report> {
        let mut opener = self.spawn(Place::At(uri.into()), Role::ServerOpener)?;
        match opener.await_note(self.timeout, |said| said.uri.clone()) {
            Ok(bound) => writeln!(io::stdout(), "{bound}")?,
            Err(cause) => return Ok(self.give_up(opener, cause)),
        }
        while let Err(cause) = opener.await_note(self.timeout, |said| said.client_came.then_some(())) {
            if opener.poll() != State::Running {
                return Ok(self.give_up(opener, cause));
            }
        }
        self.start = Instant::now();
        let (trials, roster) = self.start_responders(uri)?;
        opener.tell(&roster);
        Ok(self.finish(opener, trials))
    }

    pub fn check_against(&self, server: &str, bind: Option<&str>) -> Result<Report> {
        let at = |uri: Option<String>| uri.map_or_else(|| Place::Facing(server.into()), Place::At);
        let mut opener = self.spawn(at(bind.map(Into::into)), Role::ClientOpener(server.into()))?;
        // That covers its own opening, and then the responders'.
        let roster = match opener.await_note(2 * self.opening_time(), |said| said.roster.clone()) {
            Ok(roster) => roster,
            Err(cause) => return Ok(self.give_up(opener, cause)),
        };
        let route = |(index, uri): (_, Result<String, _>)| uri.map(|uri| place::by_way_of(server, index, &uri));
        let roster = roster.into_iter().enumerate().map(route).collect();
        let mut trials = Vec::from(Check::ALL.map(|check| Trial::new(check.name(), Vec::new())));
        self.start_drivers(&mut trials, &roster, |index| at(bind.map(|uri| place::beside(uri, index))))?;
        Ok(self.finish(opener, trials))
    }

    /// How long an endpoint may take to open, so that one which hangs leaves time for the other checks.
    fn opening_time(&self) -> Duration {
        self.timeout / 3
    }

    fn spawn(&self, place: Place, role: Role) -> Result<Process> {
        Process::start(&Job { place, key_file: self.key_file.clone().map(Into::into), role })
    }

    fn start_responders(&self, uri: &str) -> Result<(Vec<Trial>, Roster)> {
        let (mut trials, mut roster, mut indices) = (Vec::new(), Roster::new(), 0..);
        for check in Check::ALL {
            let places = indices.by_ref().take(check.responders()).map(|index| Place::At(place::beside(uri, index)));
            let responders = places.map(|place| self.spawn(place, Role::Responder));
            trials.push(Trial::new(check.name(), responders.collect::<Result<_>>()?));
        }
        let deadline = Instant::now() + self.opening_time();
        for trial in &mut trials {
            for responder in &mut trial.workers {
                let uri = responder.await_note(deadline.duration_since(Instant::now()), |said| said.uri.clone());
                trial.verdict = trial.verdict.take().or(uri.clone().err().map(Err));
                roster.push(uri);
            }
        }
        Ok((trials, roster))
    }

    fn start_drivers(&self, trials: &mut [Trial], roster: &Roster, place: impl Fn(usize) -> Place) -> Result<()> {
        let mut uris = roster.iter().cloned();
        for (index, (trial, check)) in trials.iter_mut().zip(Check::ALL).enumerate() {
            let uris: Vec<_> = uris.by_ref().take(check.responders()).collect();
            match uris.into_iter().collect() {
                Ok(uris) => trial.workers.insert(0, self.spawn(place(index), Role::Driver(check, uris))?),
                Err(cause) => trial.verdict = Some(Err(cause)),
            }
        }
        Ok(())
    }

    /// The report for an opener that has failed before any other check could start.
    fn give_up(&self, opener: Process, cause: String) -> Report {
        let mut rows = vec![Row { check: ENDPOINT, verdict: Err(cause) }];
        let verdict = Err(format!("not run, since the {ENDPOINT} check failed"));
        rows.extend(Check::ALL.map(|check| Row { check: check.name(), verdict: verdict.clone() }));
        Report { device: opener.said.device.clone().unwrap_or_default(), methods: None, rows }
    }

    fn finish(&self, opener: Process, mut trials: Vec<Trial>) -> Report {
        trials.insert(0, Trial::new(ENDPOINT, vec![opener]));
        wait_until(self.start + self.timeout, || trials.iter_mut().map(Trial::poll).filter(|over| !over).count() == 0);
        let rows = trials.iter_mut().map(|trial| Row { check: trial.name, verdict: trial.judge() }).collect();
        let mut said = trials.iter().flat_map(|trial| &trial.workers).map(|worker| &worker.said);
        Report {
            device: said.clone().find_map(|said| said.device.clone()).unwrap_or_default(),
            methods: said.find_map(|said| said.methods.clone()),
            rows,
        }
    }
}

impl Trial {
    fn new(name: &'static str, workers: Vec<Process>) -> Self {
        Self { name, workers, failed_at: None, verdict: None }
    }

    /// Returns whether it has its verdict.
    fn poll(&mut self) -> bool {
        let states: Vec<_> = self.workers.iter_mut().map(Process::poll).collect();
        if states.iter().any(|state| matches!(state, State::Failed(_) | State::Crashed(_))) {
            self.failed_at.get_or_insert_with(Instant::now);
        }
        if self.workers.iter().all(Process::has_ended) || self.failed_at.is_some_and(|at| at.elapsed() >= AFTERMATH) {
            self.verdict = Some(self.judge());
        }
        self.verdict.is_some()
    }

    /// The verdict as things stand. A crash comes before the failures that it causes, and they before lateness.
    fn judge(&mut self) -> Result<String, String> {
        let ranked = self.workers.iter_mut().map(|worker| match worker.poll() {
            State::Crashed(cause) => (0, Err(cause)),
            State::Failed(cause) => (1, Err(cause)),
            State::Running => (2, Err(TIMED_OUT.into())),
            State::Passed(seen) => (3, Ok(seen)),
        });
        let worst = ranked.min_by_key(|(rank, _)| *rank).map(|(_, verdict)| verdict);
        let worst = worst.map(|verdict| verdict.map_err(|cause| self.workers[0].at_step(&cause)));
        self.verdict.clone().or(worst).expect("a trial has a verdict or a worker")
    }
}
