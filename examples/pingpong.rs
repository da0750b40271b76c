//! Measures latency and throughput against size. It speaks the protocol of the Haskell `cci` package's pingpong.
//!
//! With no arguments it starts its own server. Otherwise run `pingpong -s`, and give the URI that it prints to
//! `pingpong -h URI`.

use std::error::Error;
use std::io::{self, BufRead, BufReader, Write};
use std::process::{self, Command, ExitCode, Stdio};
use std::time::Instant;
use std::{env, thread};

use fabricci::{Access, Attribute, Connection, Endpoint, Event, Region, RemoteHandle, Rma};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const USAGE: &str = "\
Usage: pingpong [-s | -h URI [-r BUFSIZE]] [--bind URI] [--rounds N]
  -s          run as a server, for ever
  -h URI      run as a client of the server at URI
  -r BUFSIZE  use RMA writes of up to BUFSIZE bytes
  --bind URI  open the endpoint at URI, and not on the default device
  --rounds N  time N rounds of each size, at least 16, and not 16384
With neither -s nor -h it starts its own server, and measures sm, tcp and, where libfabric is installed,
its sock on loopback.";

const TIMED_ROUNDS: usize = 16_384;
const GOODBYE: u8 = 1;

#[derive(Default)]
struct Options {
    serve: bool,
    server: Option<String>,
    rma: Option<usize>,
    bind: Option<String>,
    rounds: Option<usize>,
    /// Given to a server that this program starts, whose standard input is a pipe from its parent.
    exit_with_parent: bool,
}

fn main() -> ExitCode {
    match parse().and_then(run) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("pingpong: {error}");
            ExitCode::FAILURE
        }
    }
}

fn parse() -> Result<Options> {
    let mut options = Options::default();
    let mut args = env::args_os().skip(1).map(|arg| arg.to_string_lossy().into_owned());
    while let Some(arg) = args.next() {
        let mut value = || args.next().ok_or_else(|| format!("{arg} needs a value\n{USAGE}"));
        match arg.as_str() {
            "-s" => options.serve = true,
            "-h" => options.server = Some(value()?),
            "-r" => options.rma = Some(positive("BUFSIZE", &value()?)?),
            "--rounds" => options.rounds = Some(positive("N", &value()?)?),
            "--bind" => options.bind = Some(value()?),
            "--exit-with-parent" => options.exit_with_parent = true,
            "--help" => {
                println!("{USAGE}");
                process::exit(0);
            }
            _ => return Err(format!("unknown argument {arg:?}\n{USAGE}").into()),
        }
    }
    Ok(options)
}

fn positive(name: &str, text: &str) -> Result<usize> {
    let number = text.parse().ok().filter(|&number| number > 0);
    Ok(number.ok_or_else(|| format!("{name} must be a positive number, not {text:?}"))?)
}

fn run(options: Options) -> Result<()> {
    if options.exit_with_parent {
        // The pipe closes however the parent ends, `kill -9` included.
        thread::spawn(|| process::exit(io::copy(&mut io::stdin(), &mut io::sink()).is_err().into()));
    }
    match (options.serve, options.server.as_deref(), options.bind.as_deref()) {
        (true, Some(_), _) => Err(format!("give -s or -h, not both\n{USAGE}").into()),
        (true, None, bind) => serve(&open(bind)?),
        (false, Some(server), bind) => {
            let same_host = server.trim().to_ascii_lowercase().starts_with("sm:").then_some("sm://");
            measure(&open(bind.or(same_host))?, server, &options)
        }
        (false, None, Some(bind)) => measure_own_server(bind, &options),
        (false, None, None) => {
            measure_own_server("sm://", &options)?;
            writeln!(io::stdout())?;
            measure_own_server("tcp://127.0.0.1:0", &options)?;
            writeln!(io::stdout())?;
            match fabricci::libfabric() {
                Ok(_) => measure_own_server("sock://127.0.0.1:0", &options),
                Err(error) => Ok(writeln!(io::stdout(), "sock is skipped: {error}")?),
            }
        }
    }
}

/// Opens the endpoint and prints its URI.
fn open(bind: Option<&str>) -> Result<Endpoint> {
    let endpoint = bind.map_or_else(Endpoint::new, Endpoint::bind)?;
    writeln!(io::stdout(), "{}", endpoint.uri())?;
    io::stdout().flush()?;
    Ok(endpoint)
}

fn measure_own_server(bind: &str, options: &Options) -> Result<()> {
    let mut server = Command::new(env::current_exe()?)
        .args(["-s", "--exit-with-parent", "--bind", bind])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let outcome = match server.stdout.take().and_then(|output| BufReader::new(output).lines().next()) {
        Some(Ok(uri)) => open(Some(bind)).and_then(|endpoint| measure(&endpoint, &uri, options)),
        _ => Err("the server did not start".into()),
    };
    // This closes the server's standard input first.
    server.wait()?;
    outcome
}

/// What the server knows of a client. A connection's context is its index in a list of these.
enum Client {
    Gone,
    Greeting,
    Playing { _target: Option<Region> },
}

fn serve(endpoint: &Endpoint) -> Result<()> {
    let mut clients = Vec::new();
    loop {
        let idle = clients.iter().all(|client| matches!(client, Client::Gone));
        let handle = |event: Event<'_>| handle(endpoint, &mut clients, event);
        if idle { endpoint.with_event(handle)? } else { endpoint.poll(handle)? }
    }
}

fn handle(endpoint: &Endpoint, clients: &mut Vec<Client>, event: Event<'_>) -> Result<()> {
    match event {
        Event::ConnectRequest(request) => {
            let index = clients.iter().position(|client| matches!(client, Client::Gone)).unwrap_or(clients.len());
            clients.resize_with(clients.len().max(index + 1), || Client::Gone);
            clients[index] = Client::Greeting;
            request.accept(index as u64);
        }
        Event::Recv { connection, data, .. } => {
            let client = &mut clients[connection.context() as usize];
            let stays = answer(endpoint, client, connection, data).unwrap_or_else(|error| {
                eprintln!("pingpong: dropped {}: {error}", connection.peer_uri());
                false
            });
            if !stays {
                connection.disconnect();
                *client = Client::Gone;
            }
        }
        Event::Accept { context, result: Err(_), .. } => clients[context as usize] = Client::Gone,
        Event::Disconnected { connection, .. } => clients[connection.context() as usize] = Client::Gone,
        Event::DeviceFailed { error, .. } => return Err(error.into()),
        _ => {}
    }
    Ok(())
}

/// Answers one message, and says whether the client stays.
fn answer(endpoint: &Endpoint, client: &mut Client, connection: &Connection, data: &[u8]) -> Result<bool> {
    match (&*client, data) {
        (Client::Greeting, b"AM") => *client = Client::Playing { _target: None },
        (Client::Greeting, _) => {
            let size = str::from_utf8(data)?.strip_prefix("RMA ").ok_or("it asked for neither AM nor RMA")?;
            let target = endpoint.allocate(positive("BUFSIZE", size)?, Access::ReadWrite)?;
            connection.send(&target.handle().to_bytes(), 0)?;
            *client = Client::Playing { _target: Some(target) };
        }
        (_, [GOODBYE, ..]) => return Ok(false),
        _ => connection.send(data, 0)?,
    }
    Ok(true)
}

fn measure(endpoint: &Endpoint, server: &str, options: &Options) -> Result<()> {
    let connection = endpoint.connect_blocking(server, b"", Attribute::ReliableOrdered, 0, None)?;
    let rounds = options.rounds.unwrap_or(TIMED_ROUNDS);
    if let Some(limit) = options.rma {
        let source = endpoint.allocate(limit, Access::Local)?;
        connection.send_silent(format!("RMA {limit}").as_bytes(), 0)?;
        let target = wait(endpoint, |event| match event {
            Event::Recv { data, .. } => Some(RemoteHandle::from_bytes(data)),
            _ => None,
        })??;
        print_table(doubling(limit), rounds, 1, |size| {
            connection.write(Rma::new(&source, target, size), 0)?;
            wait(endpoint, |event| matches!(event, Event::Send { .. }).then_some(()))
        })?;
    } else {
        let message = vec![0; connection.max_send_size()];
        connection.send(b"AM", 0)?;
        print_table([0].into_iter().chain(doubling(message.len())), rounds, 2, |size| {
            connection.send(&message[..size], 0)?;
            wait(endpoint, |event| matches!(event, Event::Recv { .. }).then_some(()))
        })?;
    }
    connection.send_blocking(&[GOODBYE])?;
    connection.disconnect();
    Ok(())
}

/// Polls until `pick` takes an event, or something fails.
#[inline]
fn wait<T>(endpoint: &Endpoint, pick: impl Fn(Event<'_>) -> Option<T>) -> Result<T> {
    loop {
        let picked = endpoint.poll(|event| -> Result<_> {
            match event {
                Event::Send { result: Err(error), .. } | Event::DeviceFailed { error, .. } => Err(error.into()),
                Event::Disconnected { reason, .. } => Err(reason.into()),
                event => Ok(pick(event)),
            }
        })?;
        if let Some(picked) = picked {
            return Ok(picked);
        }
    }
}

fn doubling(limit: usize) -> impl Iterator<Item = usize> {
    (0..usize::BITS).map(|power| 1 << power).take_while(move |&size| size <= limit)
}

/// Times `round` at each size, half as often for each size above 64 KiB. A round crosses the link `trips` times.
fn print_table(
    sizes: impl Iterator<Item = usize>,
    rounds: usize,
    trips: u32,
    mut round: impl FnMut(usize) -> Result<()>,
) -> Result<()> {
    let mut output = io::stdout();
    writeln!(output, "Bytes\t\tLatency (one-way)\tThroughput")?;
    for size in sizes {
        let rounds = rounds / (size >> 16).max(1);
        let (warm_up, timed) = ((rounds / 16).max(2), rounds.max(16));
        (0..warm_up).try_for_each(|_| round(size))?;
        let start = Instant::now();
        (0..timed).try_for_each(|_| round(size))?;
        let micros = start.elapsed().as_secs_f64() * 1e6 / timed as f64 / f64::from(trips);
        writeln!(output, "{size:8}\t{micros:8.2} us\t\t{:8.2} MB/s", size as f64 / micros)?;
    }
    Ok(())
}
