//! `CCI_CONFIG`, `CCI_CTP` and `CCI_DEBUG`, as a Rust program meets them.
#![allow(unsafe_code)]

use std::path::Path;
use std::process::{self, Command};
use std::time::Duration;
use std::{env, fs};

use fabricci::{Attribute, Device, Endpoint, Error, OwnedEvent, Transport};
use parking_lot::{Mutex, MutexGuard};

const CLEAN: &str = "[near]\ntransport = sm\nmss = 4096\n\n[far]\ntransport = tcp\nip = 127.0.0.1\npriority = 80\n";

/// Every test holds this throughout, since they change the environment.
struct Environment(#[expect(dead_code, reason = "held for its drop")] MutexGuard<'static, ()>);

impl Environment {
    fn new() -> Self {
        static LOCK: Mutex<()> = Mutex::new(());
        let environment = Self(LOCK.lock());
        environment.set("CCI_CTP", "");
        environment
    }

    fn set(&self, name: &str, value: &str) {
        // SAFETY: the other tests wait for the lock, and no endpoint's thread reads the environment.
        unsafe { env::set_var(name, value) }
    }

    fn devices(&self, file: impl AsRef<[u8]>) -> fabricci::Result<Vec<Device>> {
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{}-cci.ini", process::id()));
        fs::write(&path, file).unwrap();
        self.set("CCI_CONFIG", path.to_str().unwrap());
        let devices = fabricci::devices();
        fs::remove_file(path).unwrap();
        devices
    }

    fn names(&self, file: &str) -> Vec<String> {
        self.devices(file).unwrap().iter().map(|device| device.name().into()).collect()
    }
}

fn open(device: &Device) -> Endpoint {
    Endpoint::builder().device(device).open().unwrap()
}

#[test]
fn each_section_is_a_device_and_there_are_no_others() {
    let environment = Environment::new();
    let [far, near] = &environment.devices(CLEAN).unwrap()[..] else { panic!("not two devices") };
    assert_eq!((far.name(), far.transport(), far.priority()), ("far", Transport::Tcp, 80));
    assert_eq!((near.name(), near.max_send_size(), near.priority()), ("near", 4096, 50));
    assert_eq!(near.settings().collect::<Vec<_>>(), [("transport", "sm"), ("mss", "4096")]);
    assert!(open(far).uri().starts_with("tcp://127.0.0.1:"));
}

#[test]
fn a_file_as_people_save_it_reads_as_the_clean_one() {
    let environment = Environment::new();
    let read = |file: &[u8]| format!("{:?}", environment.devices(file).unwrap());
    let utf16: Vec<_> = format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        format!("\u{feff}{CLEAN}"),
        CLEAN.replace("transport", "TransPort").replace("tcp", "TCP").replace("ip", "IP"),
        CLEAN.replace(" = ", "="),
        CLEAN.replace(" = ", "\t =\u{a0} ").replace('\n', " \n  ").replace('[', "[ "),
        CLEAN.replace('\n', "# why = [not]\n"),
        CLEAN.replace('\n', " ; why\n"),
        CLEAN.trim_end().into(),
        CLEAN.replace("= tcp", "= \"TCP\" # why").replace("= 4096", "='4096'").replace("127.0.0.1", "\"127.0.0.1\""),
    ];
    let others = [utf16, [b"# caf\xe9\n", CLEAN.as_bytes()].concat()];
    let clean = read(CLEAN.as_bytes());
    for file in texts.map(String::into_bytes).iter().chain(&others) {
        assert_eq!(read(file), clean, "{:?}", String::from_utf8_lossy(file));
    }
}

#[test]
fn quotes_keep_spaces_and_comment_signs_and_a_lone_one_is_text() {
    let file = "[a]\ntransport = sm\nb = \" x #1 ;2\" # why\nc = 'say \"=\"'\nd = 'tis # why\n# e = \"f\"\ng # = \"h\"";
    let environment = Environment::new();
    assert!(environment.devices(file).unwrap_err().to_string().contains("line 7: \"g\""));
    let devices = environment.devices(file.replace("\ng", "\n")).unwrap();
    assert_eq!(
        devices[0].settings().skip(1).collect::<Vec<_>>(),
        [("b", " x #1 ;2"), ("c", "say \"=\""), ("d", "'tis")]
    );
}

#[test]
fn a_wrong_file_is_refused_with_its_name_the_place_and_the_cause() {
    let environment = Environment::new();
    for (file, wanted) in [
        ("", "no section"),
        ("transport = sm", "line 1: \"transport = sm\": a `[name]` line must come before"),
        ("[a\n", "line 1: \"[a\": write `[name]` or `key = value`"),
        ("[ ]\n", "the section needs a name"),
        ("[a]\r\n\r\ntransport sm", "line 3: \"transport sm\": write"),
        ("[a]\ntransport = s\0m", "line 2: \"transport = s m\": this is not text"),
        ("\n[a]\nport = 1", "line 2, section [a]: it has no transport"),
        ("[a]\ntransport=sm\nTransport=tcp", "line 3, section [a]: transport = tcp: the key appears twice"),
        ("[a]\ntransport=sm\n[a]\ntransport=sm", "line 3, section [a]: an earlier section has the same name"),
        ("[a]\ntransport=sm\ndefault\n[b]\ntransport=sm\ndefault=1", "[b]: [a] is already the default"),
        ("[a]\ntransport=sm\ndefault=perhaps", "default = perhaps: write 1 or 0"),
        ("[a]\ntransport=sm\npriority=-1", "priority = -1: write a whole number from 0 to 100"),
        ("[a]\ntransport=sm\nmss=65537", "from 64 to 65536"),
        ("[a]\ntransport=sm\npath=/a b", "section [a]: cannot use the URI"),
        ("[a]\ntransport=tcp\nport=65536", "from 0 to 65535"),
        ("[a]\ntransport=tcp\nmtu=1,500", "mtu = 1,500: write a whole number"),
        ("[a]\ntransport=tcp\nbufsize=big", "bufsize = big: write a whole number"),
        ("[a]\ntransport=tcp\nip=10.1", "ip = 10.1: write an IPv4 or IPv6 address"),
        ("[a]\ntransport=tcp\ninterface=none7", "no interface fits interface = none7: this host has"),
        ("[a]\ntransport=tcp\nip=\"10.0.0.1", "ip = \"10.0.0.1: write an IPv4 or IPv6 address"),
        ("[a]\ntransport=tcp\nip=fe80::1", "needs the interface that it is on"),
        ("[a]\ntransport=tcp\nadvertise=store:7777", "advertise = store:7777: it has no scheme"),
        ("[a]\ntransport=tcp\nadvertise=tcp://0.0.0.0:1", "0.0.0.0 is only for binding"),
        ("[a]\ntransport=tcp\nkey_file=\"\"", "key_file = : it needs a value"),
        ("[a]\ntransport=sm\nkeyfile=k", "line 3, section [a]: keyfile = ...: write key_file"),
        ("[a]\ntransport=sm\nKey-File=k", "write key_file"),
        ("[a]\ntransport=sm\nkey file=k", "write key_file"),
        ("[a]\ntransport=tcp\nsame-host=1", "write same_host"),
        ("[a]\ntransport=tcp\nflows=0", "flows = 0: write a whole number from 1 to 16"),
        ("[a]\ntransport=sm\nipc=run/socket", "ipc = run/socket: the path must be absolute"),
        ("[a]\ntransport=sm\nipc=sm://name", "write a socket file's path"),
        ("[a]\ntransport=ofi", "an ofi device needs a provider"),
        ("[a]\ntransport=ofi\nprovider=none7", "the transport \"ofi\" is not available"),
        ("[a]\ntransport=sm\n[b]\ntransport=sm.", "line 4, section [b]: transport = sm.: write a bare name"),
        ("[a]\ntransport=tpc", "no section is usable: line 1, section [a]: the transport \"tpc\" is not available"),
    ] {
        let error = environment.devices(file).unwrap_err();
        let message = error.to_string();
        assert!(matches!(error, Error::Config { .. }), "{file:?}: {message}");
        assert!(message.contains("cci.ini: ") && message.contains(wanted), "{file:?}: {message}");
    }
    assert!(fabricci::devices().unwrap_err().to_string().contains("cci.ini: cannot read the file"));
}

#[test]
fn an_unknown_key_that_seems_to_protect_is_refused_without_its_value_unless_an_earlier_release_opens_the_file() {
    let environment = Environment::new();
    let with = |keys: &str| {
        let lines: String = keys.split(' ').map(|key| format!("{key} = hunter2\n")).collect();
        let section = format!("[a]\ntransport = tcp\nip = 127.0.0.1\n{lines}");
        // Release 0.1 opens this much, so we must.
        assert_eq!(environment.devices(&section).unwrap().len(), 1, "{keys}");
        environment.devices(section + "flows = 2\n")
    };
    let certificates = "write certificate_chain, private_key and authorities";
    for (keys, advice) in [
        ("key", "write key_file"),
        ("key_path", "write key_file"),
        ("Shared-Secret", "write key_file"),
        ("tls", "write `encryption = required`"),
        ("use_ssl", "write `encryption = required`"),
        ("encrypt", "write `encryption = required`"),
        ("certificate key ca", certificates),
        ("key_file cert_file ca_file", certificates),
        ("key_file ca", certificates),
        ("key_file second_key", "write second_key_file"),
    ] {
        let message = with(keys).unwrap_err().to_string();
        assert!(message.contains(advice) && !message.contains("hunter2"), "{keys}: {message}");
    }
    assert_eq!(with("pkey qkey hca_id cache author").unwrap().len(), 1);
}

#[test]
fn a_file_over_one_mebibyte_is_refused() {
    let environment = Environment::new();
    let mut file = b"[a]\ntransport = sm\n".to_vec();
    file.resize(1 << 20, b'#');
    assert_eq!(environment.devices(&file).unwrap().len(), 1);
    file.push(b'#');
    assert!(environment.devices(&file).unwrap_err().to_string().contains("over the limit of 1 MiB"));
    environment.set("CCI_CONFIG", "/dev/zero");
    assert!(fabricci::devices().unwrap_err().to_string().contains("over the limit of 1 MiB"));
}

#[test]
fn the_default_comes_first_and_a_foreign_transport_is_skipped() {
    let file = "[low]\ntransport=sm\npriority=1\n[cray]\ntransport=gni\nport=x\n[plain]\ntransport=sm\n\
        [chosen]\ntransport=sm\npriority=0\ndefault=1\n[high]\ntransport=sm\npriority=0x40\ndefault=no\n";
    assert_eq!(Environment::new().names(file), ["chosen", "high", "plain", "low"]);
}

#[test]
fn cci_ctp_keeps_or_drops_transports() {
    let environment = Environment::new();
    for (list, names) in [("sm", "near"), (" TCP, gni", "far"), ("^tcp,verbs", "near"), ("sm,tcp", "far near")] {
        environment.set("CCI_CTP", list);
        assert_eq!(environment.names(CLEAN).join(" "), names);
    }
    environment.set("CCI_CONFIG", "");
    environment.set("CCI_CTP", "sm");
    assert_eq!(fabricci::devices().unwrap().iter().map(Device::name).collect::<Vec<_>>(), ["sm"]);
    for (list, wanted) in [("tpc", "CCI_CTP: unknown transport \"tpc\""), ("gni", "CCI_CTP: it leaves no device")] {
        environment.set("CCI_CTP", list);
        assert!(fabricci::devices().unwrap_err().to_string().starts_with(wanted));
    }
}

#[test]
fn a_network_section_chooses_the_address() {
    let environment = Environment::new();
    let file = "[a]\ntransport=tcp\ninterface=lo\nport=5555\n[b]\ntransport=tcp\nip=127.0.0.9\n";
    let devices = environment.devices(file).unwrap();
    assert_eq!(devices[0].uri(), "tcp://127.0.0.1:5555");
    assert_eq!(devices[0].uri_at("80").unwrap(), "tcp://127.0.0.1:80");
    assert_eq!(devices[0].uri_at("localhost").unwrap(), "tcp://127.0.0.1:0");
    assert!(open(&devices[1]).uri().starts_with("tcp://127.0.0.9:"));
    let devices = environment.devices("[a]\ntransport=ofi\nprovider=TCP;ofi_rxm\nip=127.0.0.1").unwrap();
    assert_eq!(devices[0].uri_at("80").unwrap(), "ofi://tcp;ofi_rxm/127.0.0.1:80");
    assert!(open(&devices[0]).uri().starts_with("ofi://tcp;ofi_rxm/127.0.0.1:"));
}

#[test]
fn a_sock_devices_size_fits_its_mtu_and_its_unreliable_connections() {
    let environment = Environment::new();
    let devices = environment.devices("[a]\ntransport=sock\nip=127.0.0.1\nmtu=600").unwrap();
    let endpoint = open(&devices[0]);
    endpoint.connect(endpoint.uri(), b"", Attribute::Unreliable, 0, None).unwrap();
    let connection = loop {
        match endpoint.wait_event_timeout(Duration::from_secs(30)).unwrap() {
            OwnedEvent::ConnectRequest(request) => request.accept(0),
            event => break event.connection().unwrap().clone(),
        }
    };
    assert!((devices[0].max_send_size()..600).contains(&connection.max_send_size()));
}

#[test]
fn a_configured_sm_device_numbers_its_endpoints() {
    let environment = Environment::new();
    let devices = environment.devices(format!("[a]\ntransport=sm\npath=/t{}/\npid=7\nid=32", process::id())).unwrap();
    let (first, second) = (open(&devices[0]), open(&devices[0]));
    assert!(first.uri().starts_with(&format!("sm:///t{}/", process::id())), "{}", first.uri());
    let stem = first.uri().strip_suffix("/7/32").unwrap();
    assert_eq!(second.uri(), format!("{stem}/7/33"));
    assert_eq!(devices[0].uri_at("1/2").unwrap(), format!("{stem}/1/2"));
    assert_eq!(devices[0].uri_at("5555").unwrap(), "sm://");
}

#[test]
fn binding_sm_loads_no_libfabric_and_logs_only_under_cci_debug() {
    let _environment = Environment::new();
    if env::var_os("FABRICCI_TEST_CHILD").is_some() {
        let _endpoint = Endpoint::bind("sm://").unwrap();
        assert!(!fs::read_to_string("/proc/self/maps").unwrap().contains("libfabric.so"));
        return;
    }
    let log = |debug| {
        let mut child = Command::new(env::current_exe().unwrap());
        child.arg("binding_sm_loads_no_libfabric").env("FABRICCI_TEST_CHILD", "1").env("CCI_DEBUG", debug);
        let output = child.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
        String::from_utf8(output.stderr).unwrap()
    };
    assert_eq!(log(""), "");
    assert!(log("1").contains("listening"));
}
