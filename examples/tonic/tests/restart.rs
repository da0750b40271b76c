//! Runs the example as its user would: as separate processes.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

/// A run of the example. Dropping it sends `SIGKILL`.
struct Running(Child, Receiver<String>);

impl Running {
    fn start(command: &str, uri: &str) -> Self {
        let mut child =
            Command::new(env!("CARGO_BIN_EXE_health")).args([command, uri]).stdout(Stdio::piped()).spawn().unwrap();
        let (output, (sender, lines)) = (BufReader::new(child.stdout.take().unwrap()), mpsc::channel());
        std::thread::spawn(move || output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Self(child, lines)
    }

    fn line(&self) -> String {
        self.1.recv_timeout(Duration::from_secs(20)).expect("it printed nothing more")
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

#[test]
fn one_channel_outlives_servers_that_are_killed_and_restarted() {
    for link in ["sm://", "tcp://127.0.0.1:0"] {
        let mut server = Running::start("serve", link);
        let uri = server.line();
        let client = Running::start("watch", &uri);
        assert_eq!(client.line(), "SERVING", "on {uri}");
        for _ in 0..2 {
            drop(server);
            assert_eq!(client.line(), "UNREACHABLE", "on {uri}");
            server = Running::start("serve", &uri);
            assert_eq!(client.line(), "SERVING", "on {uri}");
        }
    }
}
