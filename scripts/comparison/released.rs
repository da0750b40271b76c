
// scripts/build-against appends this to the command's `site.rs`, so that it builds on a library that has no deployment
// settings. Where the library has them, its own methods go first.

#[allow(dead_code)]
trait LacksSettings: Sized {
    fn key_file<P>(self, _: P) -> Self {
        panic!("this library has no keys")
    }

    fn also_listen(self, _: &str) -> Self {
        panic!("this library has one listener")
    }

    fn advertise(self, _: &str) -> Self {
        panic!("this library advertises no other address")
    }

    fn same_host(self, _: bool) -> Self {
        self
    }
}

impl LacksSettings for fabricci::Builder {}

#[allow(dead_code)]
trait HasOneUri {
    fn uris(&self) -> Vec<String>;
}

impl HasOneUri for fabricci::Endpoint {
    fn uris(&self) -> Vec<String> {
        vec![self.uri().to_owned()]
    }
}
