//! The verdicts and the provider's details, as text or JSON.

use std::io::{self, Write};

use anyhow::{Result, bail};
use serde::Serialize;

use super::job::{self, Device, Method, Methods};

pub struct Report {
    pub device: Device,
    pub methods: Option<Methods>,
    pub rows: Vec<CheckResult>,
}

pub struct CheckResult {
    pub check: &'static str,
    /// What was seen, or the cause of the failure.
    pub verdict: Result<String, String>,
}

#[derive(Serialize)]
struct JsonRow<'a> {
    check: &'a str,
    result: &'a str,
    detail: &'a str,
    #[serde(flatten)]
    device: &'a Device,
    rma_methods: &'a Option<Methods>,
}

/// A peer's words may be in it.
fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

fn describe(method: &Method) -> String {
    let [write, read] = [&method.write, &method.read].map(|name| name.as_deref().unwrap_or("-"));
    format!("{} by {}", method.shape, if write == read { write.into() } else { format!("{write} (reads by {read})") })
}

impl Report {
    pub fn print(&self, json: bool) -> io::Result<()> {
        let mut output = io::stdout().lock();
        if !json {
            self.print_details(&mut output)?;
        }
        self.rows.iter().try_for_each(|CheckResult { check, verdict }| {
            let (result, detail) = verdict.as_ref().map_or_else(|cause| ("fail", cause), |seen| ("pass", seen));
            if json {
                let line = JsonRow { check, result, detail, device: &self.device, rma_methods: &self.methods };
                job::write_line(&mut output, &line)
            } else {
                writeln!(output, "{result}  {check:<14}  {}", printable(detail))
            }
        })
    }

    fn print_details(&self, output: &mut impl Write) -> io::Result<()> {
        let Device { transport, provider, device, libfabric, capabilities } = self.device.clone();
        let of_device = [
            ("transport", transport),
            ("provider", provider),
            ("device", device),
            ("libfabric", libfabric),
            ("capabilities", capabilities.map(|names| names.join(","))),
        ];
        let pairs =
            self.methods.as_deref().unwrap_or_default().chunk_by(|a, b| (&a.ours, &a.theirs) == (&b.ours, &b.theirs));
        let methods = pairs.map(|pair| {
            let shapes = Vec::from_iter(pair.iter().map(describe)).join(", ");
            ("RMA method", Some(format!("{} here, {} there: {shapes}", pair[0].ours, pair[0].theirs)))
        });
        for (name, value) in of_device.into_iter().chain(methods) {
            writeln!(output, "{name:<12}  {}", printable(value.as_deref().unwrap_or("-")))?;
        }
        writeln!(output)
    }

    pub fn outcome(&self) -> Result<()> {
        let failures: Vec<_> =
            self.rows.iter().filter_map(|row| Some((row.check, row.verdict.as_ref().err()?))).collect();
        let Some((check, cause)) = failures.first() else { return Ok(()) };
        bail!("{} of {} checks failed; {check}: {}", failures.len(), self.rows.len(), printable(cause))
    }
}
