//! With the `tokio` feature: byte streams on any transport, for any protocol that runs on a socket.
//!
//! ```
//! use fabricci::stream::{Listener, Stream};
//! use tokio::io::{AsyncReadExt, AsyncWriteExt};
//!
//! # tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
//! let listener = Listener::bind("sm://")?;
//! let mut client = Stream::connect(listener.uri()).await?;
//! client.write_all(b"hello").await?;
//! client.shutdown().await?;
//!
//! let mut text = String::new();
//! listener.accept().await?.read_to_string(&mut text).await?;
//! assert_eq!(text, "hello");
//! # Ok::<_, std::io::Error>(()) })?;
//! # Ok::<_, std::io::Error>(())
//! ```

mod byte_stream;
mod endpoint;
mod listener;

pub use byte_stream::Stream;
pub use listener::Listener;
