//! The peer as a program of its own, which `scripts/build-against` builds against a release.

#[path = "mod.rs"]
mod peer;
#[allow(dead_code, reason = "the peer uses a part of this module")]
#[path = "../../support/pattern.rs"]
mod support;

fn main() {
    peer::run(&std::env::args().nth(1).expect("the arguments, as one"));
}
