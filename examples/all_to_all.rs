//! Every rank of a job writes a block into every other rank's memory, and checks the blocks that it gets.
//!
//! Start `all_to_all FOLDER [URI]` with `mpirun` or `srun`. The ranks swap URIs through FOLDER, which all hosts share
//! and no other job uses. With no URI, ranks on one host use shared memory and the others the default device.

use std::error::Error;
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{env, fs, io, thread};

use fabricci::{Access, Attribute, Endpoint, OwnedEvent, RemoteHandle, Rma};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const BLOCK: usize = 1 << 16;
const PATIENCE: Duration = Duration::from_secs(60);
/// Where Open MPI, MPICH and Slurm put a process's rank and the number of ranks.
const VARIABLES: [(&str, &str); 3] =
    [("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE"), ("SLURM_PROCID", "SLURM_NTASKS")];

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("all_to_all: {error}");
    ExitCode::FAILURE
}

fn run() -> Result<()> {
    let folder = &env::args_os().nth(1).ok_or("usage: mpirun -n RANKS all_to_all FOLDER [URI]")?;
    let folder = Path::new(folder);
    let number = |name| env::var(name).ok()?.parse::<usize>().ok();
    let found = VARIABLES.iter().find_map(|&(rank, ranks)| number(rank).zip(number(ranks)));
    let (rank, ranks) = found.filter(|(rank, ranks)| rank < ranks).ok_or("no rank is set: use mpirun or srun")?;
    let endpoint = env::args().nth(2).map_or_else(Endpoint::new, |uri| Endpoint::bind(&uri))?;

    // The rename keeps a reader from seeing half a URI.
    let (draft, published) = (folder.join(format!("{rank}.new")), folder.join(format!("{rank}.uri")));
    fs::create_dir_all(folder)
        .and_then(|()| fs::write(&draft, endpoint.uri()))
        .and_then(|()| fs::rename(&draft, &published))
        .map_err(|error| format!("cannot write in {}: {error}", folder.display()))?;
    let outcome = exchange(&endpoint, folder, rank, ranks);
    fs::remove_file(published)?;
    outcome.map_err(|error| format!("rank {rank}: {error}"))?;
    println!("rank {rank} of {ranks}: {} blocks of {BLOCK} bytes arrived intact", ranks - 1);
    Ok(())
}

fn exchange(endpoint: &Endpoint, folder: &Path, rank: usize, ranks: usize) -> Result<()> {
    let outbox = endpoint.allocate(ranks * BLOCK, Access::Local)?;
    let inbox = endpoint.allocate(ranks * BLOCK, Access::Write)?;
    // Each rank connects to those below it. A connection's context is the peer's rank.
    for peer in 0..rank {
        let uri = read_when_published(&folder.join(format!("{peer}.uri")))?;
        endpoint.connect(&uri, rank.to_string().as_bytes(), Attribute::ReliableOrdered, peer as u64, None)?;
    }
    // With each peer two things must happen: our write completes, and its block arrives.
    let mut pending: Vec<u8> = (0..ranks).map(|peer| if peer == rank { 0 } else { 2 }).collect();
    let mut arrived = vec![0; BLOCK];
    while let Some(awaited) = pending.iter().position(|&count| count > 0) {
        let event = endpoint.wait_event_timeout(PATIENCE).ok_or_else(|| format!("rank {awaited} is silent"))?;
        let peer = event.connection().map_or(rank, |connection| connection.context() as usize);
        match event {
            OwnedEvent::ConnectRequest(request) => match String::from_utf8_lossy(request.payload()).parse() {
                Ok(caller) if (rank + 1..ranks).contains(&caller) => request.accept(caller as u64),
                _ => request.reject_with(b"not a rank of this job")?,
            },
            OwnedEvent::Connect { result, .. } | OwnedEvent::Accept { result, .. } => {
                result?.send_silent(&inbox.handle().to_bytes(), 0)?;
            }
            OwnedEvent::Recv { data, .. } if *data == *b"written" => {
                inbox.copy_out(peer * BLOCK, &mut arrived)?;
                if arrived != block(peer, rank) {
                    return Err(format!("the block from rank {peer} is wrong").into());
                }
                pending[peer] -= 1;
            }
            OwnedEvent::Recv { connection, data, .. } => {
                outbox.copy_in(peer * BLOCK, &block(rank, peer))?;
                let rma = Rma::new(&outbox, RemoteHandle::from_bytes(&data)?, BLOCK).message(b"written");
                connection.write(rma.local_offset(peer * BLOCK).remote_offset((rank * BLOCK) as u64), 0)?;
            }
            OwnedEvent::Send { result, .. } => {
                result?;
                pending[peer] -= 1;
            }
            OwnedEvent::Disconnected { reason, .. } if pending[peer] > 0 => {
                return Err(format!("lost rank {peer}: {reason}").into());
            }
            OwnedEvent::DeviceFailed { error, .. } => return Err(error.into()),
            _ => {}
        }
    }
    Ok(())
}

fn read_when_published(path: &Path) -> Result<String> {
    let start = Instant::now();
    loop {
        match fs::read_to_string(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && start.elapsed() < PATIENCE => {
                thread::sleep(Duration::from_millis(10));
            }
            outcome => return Ok(outcome.map_err(|error| format!("cannot read {}: {error}", path.display()))?),
        }
    }
}

/// Bytes that differ for each sender, receiver and offset.
fn block(from: usize, to: usize) -> Vec<u8> {
    (0..BLOCK as u64 / 8).flat_map(|index| ((from as u64) << 40 | (to as u64) << 16 | index).to_le_bytes()).collect()
}
