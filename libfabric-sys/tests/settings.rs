//! The settings that providers make for themselves. This is the only test in its process, as it changes the environment.
#![allow(unsafe_code)]

use std::env;

use fabricci_libfabric_sys::{tidily, with_own_settings, without_rxm_segments};

#[test]
fn a_providers_own_setting_is_there_just_when_it_is_read() {
    const NAME: &str = "PSM2_MULTI_EP";
    // SAFETY: no other thread uses the environment.
    tidily(|| unsafe { env::set_var(NAME, "1") });
    assert_eq!(env::var_os(NAME), None);
    with_own_settings("psm2", || {
        tidily(|| assert_eq!(env::var(NAME).as_deref(), Ok("1")));
        assert_eq!(env::var(NAME).as_deref(), Ok("1"));
    });
    assert_eq!(env::var_os(NAME), None);
    with_own_settings("tcp", || assert_eq!(env::var_os(NAME), None));
    // SAFETY: as above.
    unsafe { env::set_var(NAME, "1") };
    with_own_settings("psm2", || assert_eq!(env::var(NAME).as_deref(), Ok("1")));
    assert_eq!(env::var(NAME).as_deref(), Ok("1"));

    // SAFETY: as above.
    tidily(|| unsafe { env::set_var("FI_HMEM_CUDA_USE_DMABUF", "0") });
    assert_eq!(env::var("FI_HMEM_CUDA_USE_DMABUF").as_deref(), Ok("0"), "each registration reads it");

    without_rxm_segments(|| assert_eq!(env::var("FI_OFI_RXM_SAR_LIMIT").as_deref(), Ok("0")));
    assert_eq!(env::var_os("FI_OFI_RXM_SAR_LIMIT"), None);
}
