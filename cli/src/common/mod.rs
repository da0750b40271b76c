//! What the subcommands share.

pub mod child;
pub mod greeting;
pub mod output;
pub mod place;
pub mod security;
pub mod uri;
