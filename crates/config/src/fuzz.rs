//! Fuzz targets: both formats, from a file's bytes to the model and back to text.

use std::fs;
use std::path::Path;

use ::toml::de::{DeTable, DeValue};
use tempfile::TempDir;
use tightwire_fuzz::fuzz;
use zeroize::Zeroizing;

use super::*;
use crate::source::{Access, Contents};

/// No message may show any part of this key.
const SECRET: &str = "yAnz5TF+lXXJte14tji3zlMNq+hd2rYUIgJBgB3fBmk=";

const TOML_TUNNEL: &str = r#"[interface]
name = "tw0"
private_key = "SECRET"
listen_port = 51820
address = ["100.64.0.1/24", "2001:db8::1/64"]
mtu = 1420
table = "auto"
fwmark = 0xca6c
clamp_mss = true
pre_up = ["a %i", 'b']
post_down = ["c"]
dns = ["192.0.2.53", "a.example"]
save_config = false

[[peer]]
name = "b" # A comment.
public_key = "AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE="
preshared_key = "SECRET"
endpoint = "gw.example:51820"
allowed_ips = [
    "10.1.0.0/16", # Another.
    "::/0",
]
persistent_keepalive = 25

[[peer]]
public_key = "AgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgI="
preshared_key_file = "key"
endpoint = "[fe80::1%wan0]:7"
allowed_ips = ["10.2.0.0/16", "10.1.2.3"]
"#;

const TOML_PROCESS: &str = r#"peer = [{ public_key = "AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE=", allowed_ips = ["10.0.0.0/8"] }]
interface.private_key_file = "key"
interface.table = "off"
interface.leak_guard = true
interface.guard_prefixes = ["10.0.0.0/8"]
interface.multipath = false
interface.source_address = ["192.0.2.1"]

[dataplane]
ports = ["lan0", "wan0"]
threading = "pipeline"
lanes = 1
cpus = [1, 2]
busy_poll = false
interrupts = [0]
xdp = "copy"
bypass_prefixes = ["10.0.0.0/8"]

[metrics]
listen = "127.0.0.1:9586"
"#;

const WG_QUICK: &str = "[Interface]
PrivateKey = SECRET
ListenPort = 51820
Address = 100.64.0.1/24, 2001:db8::1
DNS = 192.0.2.53, a.example
MTU = 1420
Table = 77
FwMark = 0xca6c
PreUp = a %i # A comment.
PostDown = b
SaveConfig = true

[Peer]
# friendly_name = b
PublicKey = AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE=
PresharedKey = SECRET
Endpoint = gw.example:51820
AllowedIPs = 10.1.0.0/16, ::/0
PersistentKeepalive = 25

### begin c ###
[peer] # word
# Name: d
publickey=AgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgI=
Endpoint = [fe80::1%wan0]:7
AllowedIPs = 10.2.0.0/16
AllowedIPs = 10.1.2.3
### end c ###
#[Peer]
";

#[test]
fn toml_files() {
    let directory = TempDir::new().unwrap();
    fs::write(directory.path().join("key"), SECRET).unwrap();
    let path = directory.path().join("tw0.toml");
    let samples = [TOML_TUNNEL, TOML_PROCESS].map(|text| text.replace("SECRET", SECRET));
    let other = load_text(&path, Format::Toml, &samples[0]).unwrap();
    fuzz(5000, &samples, |input| {
        let Some((text, tunnel)) = load_input(&path, Format::Toml, input) else {
            return false;
        };
        let written = toml::write(&tunnel, "");
        assert_eq!(
            load_text(&path, Format::Toml, &written).as_ref(),
            Ok(&tunnel)
        );
        // Simulates the changes that `wg set` can make before a save.
        let live = Tunnel {
            listen_port: other.listen_port,
            peers: other.peers.clone(),
            ..tunnel.clone()
        };
        let edited = toml::edit(&text, &tunnel, &live).unwrap();
        let expected = load_text(&path, Format::Toml, &toml::write(&live, "")).ok();
        let saved = load_text(&path, Format::Toml, &edited).ok();
        let sorted = |mut tunnel: Tunnel| {
            tunnel.peers.sort_by_key(|peer| peer.public_key);
            (tunnel.peers.iter_mut()).for_each(|peer| peer.allowed_ips.sort());
            tunnel
        };
        assert_eq!(saved.map(sorted), expected.map(sorted), "{}", *edited);
        true
    });
}

#[test]
fn wg_quick_files() {
    let path = Path::new("wg0.conf");
    let text = WG_QUICK.replace("SECRET", SECRET);
    let from_windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16 = from_windows.encode_utf16().flat_map(u16::to_le_bytes);
    let latin1 = [b"# caf\xe9\n", text.as_bytes()].concat();
    let samples = [text.into_bytes(), latin1, utf16.collect()];
    fuzz(10_000, &samples, |input| {
        let Some((text, tunnel)) = load_input(path, Format::WgQuick, input) else {
            return false;
        };
        let saved = wg_quick::write(&tunnel, &text);
        assert_eq!(
            load_text(path, Format::WgQuick, &saved).as_ref(),
            Ok(&tunnel)
        );
        // TOML refuses some settings that wg-quick accepts, and `import` then warns.
        if let Ok(imported) = load_text(path, Format::Toml, &toml::write(&tunnel, "")) {
            let format = tunnel.format;
            assert_eq!(Tunnel { format, ..imported }, tunnel);
        }
        true
    });
}

fn load_text(path: &Path, format: Format, text: &str) -> Result<Tunnel, Error> {
    let text = whitespace::normalize(text);
    Ok(load_tunnel(&Source::in_memory(path, format, text)?)?.0)
}

/// Loads the input, and checks every error and warning that results.
fn load_input(path: &Path, format: Format, input: &[u8]) -> Option<(Zeroizing<String>, Tunnel)> {
    let contents = Contents::decode(input.to_vec().into(), Access::default());
    contents.check_encoding(Some(format)).ok()?;
    let text = contents.text;
    let document = (format == Format::Toml).then(|| DeTable::parse(&text));
    let is_toml = document.as_ref().map(Result::is_ok);
    if document.is_some_and(|it| it.is_ok_and(|it| opens_outside_file(it.get_ref()))) {
        return None;
    }
    let source = Source::in_memory(path, format, text.clone()).unwrap();
    let mut warnings = Warnings::default();
    let draft = parse(&source, &mut warnings);
    // Our scanner and the `toml` crate agree on what is TOML.
    match &draft {
        Ok(_) => assert_ne!(is_toml, Some(false), "{}", *text),
        Err(error) if error.to_string().contains("not valid TOML") => {
            assert_eq!(is_toml, Some(false), "{error}\n{}", *text);
        }
        Err(_) => {}
    }
    match draft.and_then(|draft| check::config(vec![draft], &Overrides::default(), warnings)) {
        Ok(mut config) => {
            config.warnings.iter().for_each(|it| check_message(it));
            Some((text, config.tunnels.pop()?))
        }
        Err(error) => {
            assert!(error.help().is_some(), "no cure: {error}");
            let message = error.with_cure_inline().to_string();
            assert!(message.starts_with(path.to_str()?), "no place: {message}");
            check_message(&message);
            None
        }
    }
}

fn check_message(message: &str) {
    assert!(!message.contains(char::is_control), "{message:?}");
    // A shorter part cannot be told from a word, and leaves the key's strength at 128 bits.
    let mut parts = (0..=SECRET.len() - 22).map(|start| &SECRET[start..start + 22]);
    assert!(!parts.any(|part| message.contains(part)), "{message}");
}

/// Whether loading would open a file outside the test's directory.
fn opens_outside_file(table: &DeTable) -> bool {
    fn within(key: &str, value: &DeValue) -> bool {
        match value {
            DeValue::String(path) => key.ends_with("_file") && path.contains('/'),
            DeValue::Array(items) => items.iter().any(|item| within(key, item.get_ref())),
            DeValue::Table(table) => opens_outside_file(table),
            _ => false,
        }
    }
    (table.iter()).any(|(key, value)| within(key.get_ref(), value.get_ref()))
}
