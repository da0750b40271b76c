//! Connections take turns, in both directions.

use crate::common::*;
use crate::support::*;

fn flood(link: &str) {
    let endpoint = Endpoint::bind(link).unwrap();
    let connection = endpoint.reach(&Parent::hear());
    loop {
        match connection.send_silent(b"flood", 0) {
            Err(Error::Full) => drop(endpoint.wait_event()),
            outcome => outcome.unwrap(),
        }
    }
}

/// A server with a slow handler, which echoes all but the flood.
struct Busy {
    endpoint: Endpoint,
    handler_time: Duration,
}

impl Busy {
    /// Serves until `client` has an event. Returns that, the handler calls and the time.
    fn serve_until_event_of(&self, client: &Endpoint) -> (OwnedEvent, (usize, Duration)) {
        let (start, mut calls) = (Instant::now(), 0);
        loop {
            if let Some(event) = client.get_event() {
                return (event, (calls, start.elapsed()));
            }
            assert!(start.elapsed() < PATIENCE, "no answer after {calls} handler calls");
            match self.endpoint.get_event() {
                Some(OwnedEvent::ConnectRequest(request)) => request.accept(0),
                Some(OwnedEvent::Recv { data, .. }) if *data == *b"flood" => {
                    let begun = Instant::now();
                    while begun.elapsed() < self.handler_time {}
                    calls += 1;
                }
                Some(OwnedEvent::Recv { connection, data, .. }) => connection.send_silent(&data, 0).unwrap(),
                _ => {}
            }
        }
    }
}

#[test]
fn a_flood_delays_an_echo_by_tens_of_handler_calls_and_a_connect_by_about_a_thousand() {
    each_link(|link| {
        for handler_time in [20, 500].map(Duration::from_micros) {
            let server = Busy { endpoint: Endpoint::bind(link).unwrap(), handler_time };
            let client = Endpoint::bind(link).unwrap();
            let (connection, _) = client.pair_with(&server.endpoint);
            let flooder = Process::spawn(link, flood);
            flooder.tell(server.endpoint.uri());
            let flooded = server.endpoint.admit();
            eventually("the flood has piled up", || flooded.counters().unwrap().messages_received > 50_000);

            let echoes = (0..size(9, 50)).map(|_| {
                connection.send_silent(b"one", 0).unwrap();
                let (event, wait) = server.serve_until_event_of(&client);
                assert!(matches!(event, OwnedEvent::Recv { .. }), "{event:?}");
                wait
            });
            let [echo, worst_echo] = percentiles(echoes.collect(), [50, 100]);
            let connects = (0..size(3, 9)).map(|_| {
                client.ask(server.endpoint.uri());
                let (event, wait) = server.serve_until_event_of(&client);
                assert!(matches!(event, OwnedEvent::Connect { result: Ok(_), .. }), "{event:?}");
                wait
            });
            let [connect, worst_connect] = percentiles(connects.collect(), [50, 100]);
            figure(
                link,
                format!(
                    "flood, handler of {handler_time:?}, (calls, time): echo {echo:.1?}, worst {worst_echo:.1?}; \
                     connect {connect:.1?}, worst {worst_connect:.1?}"
                ),
            );
            assert!(echo.0 < 100, "an echo waited for {echo:?}");
            assert!(connect.0 < 3000, "a connect waited for {connect:?}");
        }
    });
}
