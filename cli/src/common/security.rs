//! The flags that say whom an endpoint talks to, and whether it encrypts.

use std::ffi::OsString;

use clap::ValueEnum;
use fabricci::{Builder, Encryption};
use serde::{Deserialize, Serialize};

/// The paths are not `PathBuf`s, which can be sent to a worker only if they are UTF-8.
#[derive(Clone, Default, clap::Args, Serialize, Deserialize)]
pub struct SecurityFlags {
    /// Talk only to a peer that has the key in this file. It encrypts tcp
    #[arg(long, value_name = "PATH")]
    key_file: Option<OsString>,
    /// Also admit a client that has the key in this file
    #[arg(long, value_name = "PATH")]
    second_key_file: Option<OsString>,
    /// Encrypt tcp, and talk only to a peer whose certificate is from one of the authorities. The three are PEM files
    #[arg(long, num_args = 3, action = clap::ArgAction::Set, value_names = ["CHAIN", "PRIVATE_KEY", "AUTHORITIES"])]
    certificates: Vec<OsString>,
    /// Whether a key encrypts, and whether a link that cannot is allowed [default: where-possible]
    #[arg(long, value_name = "WHEN", ignore_case = true)]
    encryption: Option<EncryptionFlag>,
}

#[derive(Clone, Copy, ValueEnum, Serialize, Deserialize)]
enum EncryptionFlag {
    #[value(alias = "where_possible")]
    WherePossible,
    Required,
    Off,
}

impl SecurityFlags {
    pub fn apply(&self, mut builder: Builder) -> Builder {
        builder = self.key_file.iter().fold(builder, Builder::key_file);
        builder = self.second_key_file.iter().fold(builder, Builder::second_key_file);
        if let [chain, private_key, authorities] = &self.certificates[..] {
            builder = builder.certificates(chain, private_key, authorities);
        }
        match self.encryption {
            None => builder,
            Some(EncryptionFlag::WherePossible) => builder.encryption(Encryption::WherePossible),
            Some(EncryptionFlag::Required) => builder.encryption(Encryption::Required),
            Some(EncryptionFlag::Off) => builder.encryption(Encryption::Off),
        }
    }

    /// The same flags, for another process.
    pub fn to_arguments(&self) -> Vec<OsString> {
        let encryption = self.encryption.and_then(|flag| flag.to_possible_value()).map(|value| value.get_name().into());
        let flags = [
            ("--key-file", self.key_file.as_slice()),
            ("--second-key-file", self.second_key_file.as_slice()),
            ("--certificates", &self.certificates),
            ("--encryption", encryption.as_slice()),
        ];
        let given = flags.into_iter().filter(|(_, values)| !values.is_empty());
        given.flat_map(|(name, values)| [&[name.into()], values].concat()).collect()
    }
}
