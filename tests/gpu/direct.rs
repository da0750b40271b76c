//! Whether the adapter moves a GPU's bytes by itself.

use fabricci::{GpuKind, RmaMethod};

use crate::driver::on_any_gpu;
use crate::*;

#[test]
fn rma_is_native_on_just_the_devices_that_say_they_take_gpu_memory() {
    on_any_gpu(|link| {
        let is_ours = |device: &fabricci::Device| provider(link).is_some() && device.provider() == provider(link);
        let devices = fabricci::devices().unwrap();
        let is_direct = devices.into_iter().find(is_ours).is_some_and(|it| it.gpu_direct(GpuKind::Cuda).is_ok());
        if let Ok(profile) = std::env::var("STRICT_PROVIDER_PROFILE") {
            assert_eq!(is_direct, profile.contains("+hmem"));
        }
        let expected = Some(if is_direct { RmaMethod::Native } else { RmaMethod::Frames });
        let (pair, bytes, pages) = (Pair::new(link), pattern(1, 8 * PAGE), [scattered(8, 3), scattered(8, 5)]);
        let blank = vec![0; bytes.len()];
        let (source, back) = (on_gpu(&pair.client, &bytes), on_host(&pair.client, &blank));
        let theirs = on_gpu(&pair.server, &blank);
        let rma = |ours| Rma::pages(ours, theirs.handle(), PAGE, &pages[0], &pages[1]);
        pair.to_server.write(rma(&source), Completion::Blocking).unwrap();
        assert_eq!(pair.to_server.rma_method(), expected);
        pair.to_server.read(rma(&back), Completion::Blocking).unwrap();
        assert_eq!(pair.to_server.rma_method(), expected);
        assert!(back.seen() == bytes);
    });
}
