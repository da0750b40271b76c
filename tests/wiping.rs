//! What is wiped before it is freed. The allocator that looks needs a binary of its own.
#![cfg(feature = "tls")]
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::{env, fs, process, slice};

use fabricci::Endpoint;
use zeroize::Zeroizing;

static SECRET: OnceLock<[u8; 32]> = OnceLock::new();
/// The blocks that held it when they were freed.
static LEFT: AtomicU32 = AtomicU32::new(0);

struct Searching;

#[global_allocator]
static ALLOCATOR: Searching = Searching;

// SAFETY: every block comes from the system's allocator, and goes back to it.
unsafe impl GlobalAlloc for Searching {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: passed on to our caller.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the block is still allocated, nobody else uses it, and it was filled when it was made.
        let block = unsafe { slice::from_raw_parts(start, layout.size()) };
        if SECRET.get().is_some_and(|secret| block.windows(32).any(|bytes| bytes[0] == secret[0] && bytes == secret)) {
            LEFT.fetch_add(1, Relaxed);
        }
        // SAFETY: passed on to our caller.
        unsafe { System.dealloc(start, layout) }
    }
}

#[test]
fn no_decoded_private_key_and_no_copy_of_a_shared_key_is_freed_unwiped() {
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ED25519).unwrap();
    let certificate = rcgen::CertificateParams::new(["store".into()]).unwrap().self_signed(&key).unwrap();
    let path = env::temp_dir().join(format!("fabricci-wiping-{}.pem", process::id()));
    fs::write(&path, key.serialize_pem() + &certificate.pem()).unwrap();
    // This is where PKCS #8 has the seed of an Ed25519 key.
    let secret = SECRET.get_or_init(|| key.serialized_der()[16..48].try_into().unwrap());

    let builder = Endpoint::builder().key(Zeroizing::new(secret.to_vec())).second_key(secret);
    let opened = builder.certificates(&path, &path, &path).bind("tcp://127.0.0.1:0");
    fs::remove_file(path).unwrap();
    drop(opened.unwrap());
    assert_eq!(LEFT.load(Relaxed), 0);

    drop(std::hint::black_box(secret.to_vec()));
    assert_eq!(LEFT.load(Relaxed), 1, "the allocator finds a copy");
}
