//! Two versions of libfabric talk to each other.
//!
//! `scripts/test-matrix` runs this, with the second version's folder in `FABRICCI_OTHER_LIBFABRIC`.

mod support;

use support::*;

fn version() -> String {
    format!("{:?}", fabricci::libfabric().unwrap().version)
}

fn start(link: &str, folder: &str, role: fn(&str)) -> Process {
    Process::spawn_with(link, role, |command| command.env("LD_LIBRARY_PATH", folder))
}

fn client(argument: &str) {
    let (link, server) = argument.split_once(' ').unwrap();
    let endpoint = Endpoint::bind(link).unwrap();
    Remote::open(&endpoint, server, MIB).exercise(&endpoint);
}

#[test]
fn messages_and_rma_pass_between_versions_whichever_listens() {
    let other = std::env::var("FABRICCI_OTHER_LIBFABRIC").expect("run this through scripts/test-matrix");
    let versions = ["", &other].map(|folder| start("", folder, |_| Parent::tell(&version())).hear());
    assert_ne!(versions[0], versions[1], "both folders give the same libfabric");
    let link = "sock://127.0.0.1:0";
    for (listening, connecting) in [("", other.as_str()), (&other, "")] {
        let server = Echo::from(start(link, listening, Echo::role));
        start(&format!("{link} {}", server.uri), connecting, client).finish();
    }
}
