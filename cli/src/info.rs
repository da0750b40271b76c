//! `fabricci info`: what this machine offers, and why it lacks the rest.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use anyhow::{Result, ensure};
use fabricci::{Access, Device, Endpoint, Gpu, GpuKind, MAX_PAYLOAD, Transport};
use serde::Serialize;

use crate::common::output::write_json_line;
use crate::common::place::DEPLOYMENT_KEYS;

#[derive(clap::Args)]
pub struct InfoOptions {
    /// List only devices with all of these capabilities, such as rma or hmem
    #[arg(short, long, value_name = "NAME", value_delimiter = ',', visible_alias = "caps")]
    capability: Vec<String>,
    /// List only devices of this transport: sm, tcp, verbs, sock or ofi
    #[arg(short, long, value_name = "NAME")]
    transport: Option<Transport>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Inventory {
    version: &'static str,
    libfabric: Option<LibfabricEntry>,
    devices: Vec<DeviceEntry>,
    gpus: Vec<GpuEntry>,
    unavailable: Vec<Unavailable>,
}

#[derive(Serialize)]
struct LibfabricEntry {
    version: String,
    providers: Vec<String>,
    /// The reason, for each provider that gives no device.
    unusable: BTreeMap<String, String>,
}

#[derive(Serialize)]
struct DeviceEntry {
    name: String,
    transport: &'static str,
    address: String,
    provider: Option<String>,
    default: bool,
    up: bool,
    max_send_size: usize,
    max_connect_payload: usize,
    bits_per_s: Option<u64>,
    pci: Option<String>,
    capabilities: Vec<&'static str>,
    deployment: BTreeMap<String, String>,
    /// By the kind of GPU.
    gpu_memory: BTreeMap<String, GpuPath>,
}

#[derive(Serialize)]
struct GpuEntry {
    kind: String,
    ordinal: u32,
    name: String,
}

/// How a device takes a GPU's memory.
#[derive(Serialize)]
struct GpuPath {
    path: &'static str,
    reason: String,
}

#[derive(Serialize)]
struct Unavailable {
    what: &'static str,
    reason: String,
}

pub fn run(options: &InfoOptions) -> Result<()> {
    let report = gather(options)?;
    let mut output = io::stdout().lock();
    if options.json {
        write_json_line(&mut output, &report)?;
    } else {
        print(&mut output, &report)?;
    }
    ensure!(!report.devices.is_empty(), "no device has {}", options.filter());
    Ok(())
}

impl InfoOptions {
    fn admits(&self, device: &Device) -> bool {
        let has = |wanted: &String| {
            let wanted = wanted.trim().to_ascii_lowercase();
            device.capabilities().contains(&wanted.trim_start_matches("fi_"))
        };
        self.transport.is_none_or(|transport| transport == device.transport()) && self.capability.iter().all(has)
    }

    fn filter(&self) -> String {
        let transport = self.transport.map(|transport| format!("the transport {transport}"));
        let capabilities = self.capability.iter().map(|name| format!("the capability {name:?}"));
        let terms: Vec<_> = transport.into_iter().chain(capabilities).collect();
        if terms.is_empty() { "been configured".into() } else { terms.join(" and ") }
    }
}

fn gather(options: &InfoOptions) -> Result<Inventory> {
    let devices = fabricci::devices()?;
    let libfabric = fabricci::libfabric().and_then(|library| Ok((library.unusable()?, library)));
    let mut unavailable = Vec::new();
    match &libfabric {
        Err(error) => unavailable.push(Unavailable { what: "libfabric", reason: reason(error) }),
        Ok(_) if devices.iter().any(|device| device.transport() == Transport::Verbs) => {}
        Ok(_) => unavailable.push(Unavailable { what: "verbs", reason: why_no_verbs() }),
    }
    if let Err(error) = fabricci::cross_process_copy() {
        let reason = format!("{}; same-host RMA on registered memory takes one more copy", reason(&error));
        unavailable.push(Unavailable { what: "cross-process copy", reason });
    }
    let describe_gpu = |gpu: Gpu| Ok(GpuEntry { kind: gpu.kind.to_string(), ordinal: gpu.ordinal, name: gpu.name()? });
    let gpus = fabricci::gpus(GpuKind::Cuda);
    let first_gpu = gpus.as_ref().map(|gpus| gpus[0]);
    if let Err(reason) = first_gpu.map_err(reason) {
        unavailable.push(Unavailable { what: "cuda", reason: format!("{reason}; no device takes a GPU's memory") });
    }
    let default = devices.iter().position(Device::is_up);
    let admitted = devices.iter().enumerate().filter(|(_, device)| options.admits(device));
    Ok(Inventory {
        version: env!("CARGO_PKG_VERSION"),
        libfabric: libfabric.ok().map(|(unusable, library)| LibfabricEntry {
            version: format!("{}.{}", library.version.0, library.version.1),
            providers: library.providers,
            unusable: unusable.into_iter().collect(),
        }),
        devices: admitted.map(|(index, device)| describe(device, Some(index) == default, first_gpu)).collect(),
        gpus: gpus.iter().flatten().copied().map(describe_gpu).collect::<Result<_>>()?,
        unavailable,
    })
}

fn reason(error: &fabricci::Error) -> String {
    match error {
        fabricci::Error::Unavailable { reason, .. } => reason.clone(),
        other => other.to_string(),
    }
}

fn why_no_verbs() -> String {
    const CLASS: &str = "/sys/class/infiniband";
    let adapters = std::fs::read_dir(CLASS).into_iter().flatten().flatten();
    let names: Vec<_> = adapters.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    if names.is_empty() {
        return format!("no RDMA device: the kernel lists none in {CLASS}");
    }
    format!(
        "the kernel lists {}, but no verbs device is offered: check that the port is up and has an IP address, \
         that ibverbs-providers is installed, and that the configuration includes it",
        names.join(", ")
    )
}

/// Gives the adapter some of a GPU's memory. A provider offers `FI_HMEM` even if libfabric could not start CUDA.
fn try_gpu_direct(device: &Device, gpu: Gpu) -> fabricci::Result<()> {
    device.gpu_direct(gpu.kind)?;
    let endpoint = Endpoint::builder().dial_only(true).facing(&device.uri())?;
    endpoint.allocate_gpu(gpu, 64 << 10, Access::ReadWrite)?.gpu_direct()
}

fn describe(device: &Device, default: bool, first_gpu: Result<Gpu, &fabricci::Error>) -> DeviceEntry {
    let cuda = match first_gpu.map(|gpu| try_gpu_direct(device, gpu)) {
        Err(error) => GpuPath { path: "none", reason: reason(error) },
        Ok(Ok(())) => GpuPath { path: "direct", reason: "the provider takes it with FI_HMEM".into() },
        Ok(Err(error)) => GpuPath { path: "staged", reason: reason(&error) },
    };
    DeviceEntry {
        name: device.name().into(),
        transport: device.transport().name(),
        address: device.uri(),
        provider: device.provider().map(Into::into),
        default,
        up: device.is_up(),
        max_send_size: device.max_send_size(),
        max_connect_payload: MAX_PAYLOAD,
        bits_per_s: device.rate(),
        pci: device.pci().map(|[domain, bus, slot, function]| format!("{domain:04x}:{bus:02x}:{slot:02x}.{function}")),
        capabilities: device.capabilities().to_vec(),
        deployment: device
            .settings()
            .filter(|(key, _)| DEPLOYMENT_KEYS.contains(key))
            .map(|(key, value)| (key.into(), value.into()))
            .collect(),
        gpu_memory: [(GpuKind::Cuda.to_string(), cuda)].into(),
    }
}

fn print(output: &mut impl Write, report: &Inventory) -> io::Result<()> {
    writeln!(output, "fabricci {}", report.version)?;
    if let Some(LibfabricEntry { version, providers, .. }) = &report.libfabric {
        writeln!(output, "libfabric {version}, with the providers {}", providers.join(", "))?;
    }
    if !report.devices.is_empty() {
        let header = ["DEVICE", "TRANSPORT", "ADDRESS", "STATE", "MAX SEND", "GBIT/S", "CAPABILITIES"];
        let rows: Vec<_> = [header.map(String::from)].into_iter().chain(report.devices.iter().map(cells)).collect();
        let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        writeln!(output)?;
        for row in &rows {
            let padded = row.iter().enumerate().map(|(column, cell)| format!("{cell:<0$}  ", width(column)));
            writeln!(output, "{}", padded.collect::<String>().trim_end())?;
        }
    }
    for device in report.devices.iter().filter(|device| !device.deployment.is_empty()) {
        writeln!(output, "\nEndpoints on {}:", device.name.replace(char::is_control, "?"))?;
        device.deployment.iter().try_for_each(|(key, value)| writeln!(output, "  {key} = {value}"))?;
    }
    print_gpus(output, report)?;
    let unusable: Vec<_> = report.libfabric.iter().flat_map(|library| &library.unusable).collect();
    if !report.unavailable.is_empty() || !unusable.is_empty() {
        writeln!(output, "\nUnavailable:")?;
    }
    unusable.iter().try_for_each(|(provider, reason)| writeln!(output, "  the provider {provider}: {reason}"))?;
    report.unavailable.iter().try_for_each(|Unavailable { what, reason }| writeln!(output, "  {what}: {reason}"))
}

fn print_gpus(output: &mut impl Write, report: &Inventory) -> io::Result<()> {
    if report.gpus.is_empty() {
        return Ok(());
    }
    writeln!(output, "\nGPUs:")?;
    for GpuEntry { kind, ordinal, name } in &report.gpus {
        writeln!(output, "  {kind}:{ordinal}  {name}")?;
    }
    let mut groups = BTreeMap::<_, BTreeSet<_>>::new();
    for device in &report.devices {
        let name = format!("{} ({})", device.name.replace(char::is_control, "?"), device.transport);
        for (kind, GpuPath { path, reason }) in &device.gpu_memory {
            groups.entry((kind, path, reason)).or_default().insert(name.clone());
        }
    }
    groups.into_iter().try_for_each(|((kind, path, reason), names)| {
        writeln!(output, "  {kind} memory is {path} on {}, since {reason}", Vec::from_iter(names).join(", "))
    })
}

fn cells(device: &DeviceEntry) -> [String; 7] {
    let state = match (device.default, device.up) {
        (true, _) => "default",
        (false, true) => "up",
        (false, false) => "down",
    };
    [
        device.name.replace(char::is_control, "?"),
        device.transport.into(),
        device.address.clone(),
        state.into(),
        device.max_send_size.to_string(),
        device.bits_per_s.map_or("-".into(), |rate| (rate as f64 / 1e9).to_string()),
        device.capabilities.join(","),
    ]
}
