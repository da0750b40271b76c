//! The verdicts and the provider's details, as text or JSON.

use std::io::{self, Write};

use anyhow::{Result, bail};
use serde::Serialize;

use super::job::{DeviceDetails, Method, Verdict};
use crate::common::output::{printable, write_json_line};

pub struct Report {
    pub device: DeviceDetails,
    pub methods: Option<Vec<Method>>,
    /// With the name of each check.
    pub verdicts: Vec<(&'static str, Verdict)>,
}

#[derive(Serialize)]
struct JsonRow<'a> {
    check: &'a str,
    result: &'a str,
    detail: &'a str,
    #[serde(flatten)]
    device: &'a DeviceDetails,
    rma_methods: &'a Option<Vec<Method>>,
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
        self.verdicts.iter().try_for_each(|(check, verdict)| {
            let (result, detail) = verdict.as_ref().map_or_else(|cause| ("fail", cause), |seen| ("pass", seen));
            if json {
                let line = JsonRow { check, result, detail, device: &self.device, rma_methods: &self.methods };
                write_json_line(&mut output, &line)
            } else {
                writeln!(output, "{result}  {check:<14}  {}", printable(detail))
            }
        })
    }

    fn print_details(&self, output: &mut impl Write) -> io::Result<()> {
        let DeviceDetails { transport, provider, device, libfabric, capabilities } = self.device.clone();
        let of_device = [
            ("transport", transport),
            ("provider", provider),
            ("device", device),
            ("libfabric", libfabric),
            ("capabilities", capabilities.map(|names| names.join(","))),
        ];
        let methods = self.methods.as_deref().unwrap_or_default();
        let pairs = methods.chunk_by(|a, b| (&a.ours, &a.theirs) == (&b.ours, &b.theirs));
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
        let mut failures = self.verdicts.iter().filter_map(|(check, verdict)| Some((check, verdict.as_ref().err()?)));
        let Some((check, cause)) = failures.next() else { return Ok(()) };
        bail!("{} of {} checks failed; {check}: {}", 1 + failures.count(), self.verdicts.len(), printable(cause))
    }
}
