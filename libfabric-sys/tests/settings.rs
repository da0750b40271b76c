//! The settings that providers make for themselves. This is the only test in its process, as it changes the environment.
#![allow(unsafe_code)]

use std::env;

use fabricci_libfabric_sys::{tidily, with_own_settings};

#[test]
fn a_providers_own_setting_is_there_while_it_opens_and_at_no_other_time() {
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
}
