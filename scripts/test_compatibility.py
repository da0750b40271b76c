"""Checks which changes to a listing of the API count as breaking it."""

import unittest

from compatibility import broken_promises

LISTING = """\
pub const LIMIT: usize = 1024;
#[non_exhaustive] pub enum Error { Full, Rma(Fault), #[non_exhaustive] Large { size: Map<u8, u8>, limit: u8, }, }
    #[non_exhaustive] Large
    Full
    Rma(Fault)
    impl Clone for Error
pub enum Side { Client, Server { port: u16, }, }
pub fn devices() -> Result<Vec<Device>>
#[non_exhaustive] pub struct Counters { pub sent: u64, pub received: u64, }
pub struct Point { pub x: u8, }
pub struct Region { /* private fields */ }
    impl Send for Region
    pub fn copy_in(&self, offset: usize, bytes: &[u8]) -> Result<()>
    pub fn len(&self) -> usize
pub struct Handle(/* private fields */);
    pub fn len(&self) -> usize
"""


class CompatibilityTest(unittest.TestCase):
    def broken_by(self, old: str, new: str) -> str:
        self.assertIn(old, LISTING)
        return "\n".join(broken_promises(LISTING, LISTING.replace(old, new, 1)))

    def test_growth_breaks_nothing(self) -> None:
        for old, new in [
            ("{ Full,", "{ Empty, Full, Odd { a: u8, },"),
            ("limit: u8,", "limit: u8, what: fn(u8) -> u8,"),
            ("pub sent: u64,", "pub lost: u64, pub sent: u64,"),
            ("pub fn devices", "pub fn version() -> u8\npub fn devices"),
            ("    impl Send", "    impl Debug for Region\n    pub fn clear(&self)\n    impl Send"),
            ("Region { /* private", "Region { pub id: u8, /* private"),
            ("Handle(/* private fields */);", "Handle { /* private fields */ }"),
            ("#[non_exhaustive] pub struct", "pub struct"),
            ("(&self, offset: usize, bytes: &[u8])", "( &self, at: usize, data: &[u8], )"),
        ]:
            with self.subTest(new):
                self.assertEqual(self.broken_by(old, new), "")

    def test_a_removal_or_a_change_is_named(self) -> None:
        for old, new, named in [
            ("{ Full,", "{", "Error::Full"),
            ("{ Full,", "{ Full(u8),", "Error::Full has no fields"),
            ("{ Full,", "{ #[non_exhaustive] Full,", "Error::Full has no fields"),
            ("Rma(Fault),", "Rma(u8),", "Error::Rma has the field 0: Fault"),
            (" limit: u8,", "", "Error::Large has the field limit: u8"),
            ("Map<u8, u8>", "Map<u8, u16>", "size: Map<u8, u8>"),
            ("pub sent: u64", "pub sent: u32", "Counters has the field pub sent: u64"),
            ("    impl Clone for Error\n", "", "Error: impl Clone for Error"),
            ("    pub fn len(&self) -> usize\n", "", "Region: pub fn len"),
            ("offset: usize", "offset: u64", "copy_in(&self, usize, &[u8])"),
            ("pub fn copy_in", "pub unsafe fn copy_in", "copy_in"),
            ("Vec<Device>", "Box<[Device]>", "pub fn devices"),
            ("1024", "512", "LIMIT"),
            ("pub struct Region {", "pub struct Region<'a> {", "pub struct Region"),
            ("pub struct Point { pub x: u8, }\n", "", "pub struct Point"),
        ]:
            with self.subTest(named):
                self.assertIn(named, self.broken_by(old, new))

    def test_what_a_program_may_match_exhaustively_cannot_grow(self) -> None:
        for old, new, named in [
            ("{ Client,", "{ Client, Relay,", "Side has only the variants"),
            ("pub enum Side", "#[non_exhaustive] pub enum Side", "Side has only the variants"),
            ("port: u16,", "port: u16, host: u32,", "Side::Server has only the fields"),
            ("Rma(Fault),", "Rma(Fault, u8),", "Error::Rma has only the fields"),
            ("pub x: u8,", "pub x: u8, pub y: u8,", "Point has only the fields"),
            ("pub x: u8,", "pub x: u8, /* private fields */", "Point has only the fields"),
        ]:
            with self.subTest(new):
                self.assertIn(named, self.broken_by(old, new))
